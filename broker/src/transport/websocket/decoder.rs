//! Takes the framing off the peer's bytes, in place and as they arrive (RFC 6455, section 5).

use std::io::Cursor;

use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

const MAX_HEADER_BYTES: usize = 14;
const MAX_CONTROL_BYTES: u64 = 125;

#[derive(Default)]
pub struct Decoder {
    /// Only a client masks its frames.
    pub is_from_server: bool,
    /// The start of a header that has not arrived whole.
    header: [u8; MAX_HEADER_BYTES],
    header_len: usize,
    frame: Option<Frame>,
    /// Whether the next data frame must be a continuation.
    is_in_message: bool,
    /// The payload so far of a control frame.
    control: Vec<u8>,
    /// The payload of the last ping. Only that one needs an answer (section 5.5.3).
    pub ping: Option<Vec<u8>>,
    /// Once this is set, all further input is ignored.
    pub end: Option<End>,
}

/// A frame whose payload is arriving.
struct Frame {
    opcode: OpCode,
    remaining: u64,
    /// Rotated so that its first byte is for the next byte of the payload.
    mask: [u8; 4],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Closed,
    Violation(CloseCode, &'static str),
}

impl Decoder {
    /// Moves the MQTT bytes in `bytes` to its start, and returns how many there are.
    pub fn decode(&mut self, bytes: &mut [u8]) -> usize {
        let (mut read, mut kept) = (0, 0);
        while self.end.is_none() && read < bytes.len() {
            if self.frame.is_none() {
                read += self.read_header(&bytes[read..]);
            }
            let Some(frame) = &mut self.frame else { continue };
            let len = frame.remaining.min((bytes.len() - read) as u64) as usize;
            let payload = read..read + len;
            unmask(&mut bytes[payload.clone()], &mut frame.mask);
            (read, frame.remaining) = (payload.end, frame.remaining - len as u64);
            if let OpCode::Data(_) = frame.opcode {
                bytes.copy_within(payload, kept);
                kept += len;
            } else {
                self.control.extend_from_slice(&bytes[payload]);
            }
            if let Some(frame) = self.frame.take_if(|frame| frame.remaining == 0) {
                self.finish(frame.opcode);
            }
        }
        kept
    }

    /// Returns how much of `bytes` it has taken.
    fn read_header(&mut self, bytes: &[u8]) -> usize {
        let had = std::mem::take(&mut self.header_len);
        let fresh = bytes.len().min(MAX_HEADER_BYTES - had);
        self.header[had..had + fresh].copy_from_slice(&bytes[..fresh]);
        let mut cursor = Cursor::new(&self.header[..had + fresh]);
        let parsed = FrameHeader::parse(&mut cursor);
        let header_len = cursor.position() as usize;
        match parsed {
            Ok(Some((header, len))) => {
                self.end = self.begin(&header, len).err();
                return header_len - had;
            }
            Ok(None) => self.header_len = had + fresh,
            Err(_) => self.end = Some(violation("a frame has an unknown opcode")),
        }
        fresh
    }

    fn begin(&mut self, header: &FrameHeader, len: u64) -> Result<(), End> {
        let mask = match (header.mask, self.is_from_server) {
            (Some(_), true) => return Err(violation("a server's frame is masked")),
            (None, false) => return Err(violation("a frame is not masked")),
            (mask, _) => mask.unwrap_or_default(),
        };
        if header.rsv1 || header.rsv2 || header.rsv3 {
            return Err(violation("a frame sets a reserved bit"));
        }
        match header.opcode {
            OpCode::Control(_) if !header.is_final || len > MAX_CONTROL_BYTES => {
                return Err(violation("a control frame is fragmented or too long"));
            }
            OpCode::Control(_) => {}
            OpCode::Data(Data::Text) => {
                let detail = "MQTT needs binary frames, and this one is text"; // MQTT-6.0.0-1
                return Err(End::Violation(CloseCode::Unsupported, detail));
            }
            OpCode::Data(data) if (data == Data::Continue) != self.is_in_message => {
                return Err(violation("the fragments of a message are out of order"));
            }
            OpCode::Data(_) => self.is_in_message = !header.is_final,
        }
        self.frame = Some(Frame { opcode: header.opcode, remaining: len, mask });
        Ok(())
    }

    fn finish(&mut self, opcode: OpCode) {
        let payload = std::mem::take(&mut self.control);
        match opcode {
            OpCode::Control(Control::Ping) => self.ping = Some(payload),
            OpCode::Control(Control::Close) => self.end = Some(End::Closed),
            _ => {}
        }
    }
}

fn violation(detail: &'static str) -> End {
    End::Violation(CloseCode::Protocol, detail)
}

/// Masking is the same.
pub fn unmask(bytes: &mut [u8], mask: &mut [u8; 4]) {
    let (words, rest) = bytes.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(*mask)).to_ne_bytes();
    }
    rest.iter_mut().zip(*mask).for_each(|(byte, mask)| *byte ^= mask);
    mask.rotate_left(rest.len());
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Framed by tungstenite, which shares no code with the decoder's unmasking.
    fn frame(opcode: OpCode, is_final: bool, mask: [u8; 4], payload: &[u8]) -> Vec<u8> {
        let header = FrameHeader { opcode, is_final, mask: Some(mask), ..FrameHeader::default() };
        let frame =
            tungstenite::protocol::frame::Frame::from_payload(header, payload.to_vec().into());
        let mut bytes = Vec::new();
        frame.format(&mut bytes).unwrap();
        bytes
    }

    fn decode(mut bytes: Vec<u8>, read_len: usize) -> (Vec<u8>, Option<Vec<u8>>, Option<End>) {
        let (mut decoder, mut output) = (Decoder::default(), Vec::new());
        for chunk in bytes.chunks_mut(read_len) {
            let len = decoder.decode(chunk);
            output.extend_from_slice(&chunk[..len]);
        }
        (output, decoder.ping, decoder.end)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(6455),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_framing_in_any_reads_yields_the_payloads(
            frames in vec((prop_oneof![9 => 0..300_usize, 1 => 65_530..65_540_usize], any::<(bool, bool, [u8; 4])>()), 0..6),
            read_len in prop_oneof![1..20_usize, 20..70_000_usize],
        ) {
            let (mut wire, mut expected, mut last_ping) = (vec![], vec![], None);
            let mut data = Data::Binary;
            for (len, (is_final, pings, mask)) in frames {
                let payload: Vec<u8> = (0..len).map(|at| (at * 7 + len) as u8).collect();
                wire.extend(frame(OpCode::Data(data), is_final, mask, &payload));
                data = if is_final { Data::Binary } else { Data::Continue };
                if pings {
                    let ping = last_ping.insert(payload[..len.min(125)].to_vec());
                    wire.extend(frame(OpCode::Control(Control::Ping), true, mask, ping));
                }
                expected.extend(payload);
            }
            prop_assert!(decode(wire, read_len) == (expected, last_ping, None));
        }

        #[test]
        fn noise_means_the_same_however_it_is_read(
            noise in vec(prop_oneof![any::<u8>(), 0x80..0x8b_u8], 0..64),
            read_len in 1..16_usize,
        ) {
            prop_assert_eq!(decode(noise.clone(), read_len), decode(noise, 64));
        }
    }
}
