//! Bytes in and out: cutting input into packets, and encoding and buffering output.

mod encoder;
mod framed;
mod send_buffer;

use keelmq_protocol::frame_len;

pub(crate) use self::encoder::{Attempt, Encoder, alias_weight};
pub use self::framed::{Framed, Stream};
pub(crate) use self::framed::{READ_BYTES, Reading};
pub use self::send_buffer::SendBuffer;
use crate::end::End;
use crate::statistics::Counter;

/// Splits off the first packet, if all of it has arrived.
#[inline]
pub(crate) fn next_frame<'a>(
    input: &mut &'a [u8],
    max_size: usize,
) -> Result<Option<&'a [u8]>, End> {
    match frame_len(input).map_err(|why| why.in_byte("first byte", input[0]))? {
        Some(len) if len > max_size => Err(End::too_large(len, max_size)),
        Some(len) => Ok(input.split_off(..len).inspect(|_| Counter::PacketsReceived.add(1))),
        None => Ok(None),
    }
}
