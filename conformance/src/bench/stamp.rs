//! What a payload carries so that a subscriber can find gaps and measure latency.

/// The start of every payload. The rest is noise.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub publisher: u32,
    pub sequence: u64,
    pub sent_ns: u64,
}

impl Stamp {
    pub const BYTES: usize = 20;

    #[inline]
    pub fn write(self, payload: &mut [u8]) {
        payload[..4].copy_from_slice(&self.publisher.to_le_bytes());
        payload[4..12].copy_from_slice(&self.sequence.to_le_bytes());
        payload[12..Self::BYTES].copy_from_slice(&self.sent_ns.to_le_bytes());
    }

    #[inline]
    pub fn read(payload: &[u8]) -> Option<Self> {
        let (publisher, rest) = payload.split_first_chunk()?;
        let (sequence, rest) = rest.split_first_chunk()?;
        Some(Self {
            publisher: u32::from_le_bytes(*publisher),
            sequence: u64::from_le_bytes(*sequence),
            sent_ns: u64::from_le_bytes(*rest.first_chunk()?),
        })
    }
}
