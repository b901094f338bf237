//! Kafka's compression codecs. Inflating stops at a limit, whatever size the bytes claim or turn out to have.

use std::{
    io::{self, Read, Write},
    str::FromStr,
};

use super::corrupt;
use crate::{Error, ErrorKind, Result, invalid};

/// The most that a batch's records may take up once inflated.
pub const MAX_INFLATED_BYTES: usize = 64 << 20;

/// What Java's snappy library writes before its two version numbers and its length-prefixed blocks.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const LZ4_MAGIC: &[u8] = b"\x04\x22\x4d\x18";

/// How a batch's records are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    #[default]
    None = 0,
    /// Small and slow.
    Gzip = 1,
    /// Fast.
    Snappy = 2,
    /// Fast.
    Lz4 = 3,
    /// Small and fairly fast.
    Zstd = 4,
}

impl Compression {
    pub(super) const ALL: [(Self, &str); 5] = [
        (Self::None, "none"),
        (Self::Gzip, "gzip"),
        (Self::Snappy, "snappy"),
        (Self::Lz4, "lz4"),
        (Self::Zstd, "zstd"),
    ];

    pub(super) fn from_code(code: u16) -> Result<Self> {
        let known = Self::ALL.into_iter().map(|(codec, _)| codec).find(|&codec| codec as u16 == code);
        known.ok_or_else(|| corrupt(format_args!("its compression codec {code} is unknown")))
    }

    /// `None` if the bytes are to stay as they are. Only gzip and zstd have levels.
    pub(super) fn deflate(self, plain: &[u8], level: Option<i32>) -> Option<Vec<u8>> {
        match self {
            Self::None => None,
            Self::Gzip => {
                // As in zlib, -1 asks for the default.
                let level = level.and_then(|level| level.try_into().ok()).map(flate2::Compression::new);
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), level.unwrap_or_default());
                encoder.write_all(plain).ok()?;
                encoder.finish().ok()
            }
            Self::Snappy => snap::raw::Encoder::new().compress_vec(plain).ok(),
            Self::Lz4 => {
                let frame = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max64KB);
                let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(frame, Vec::new());
                encoder.write_all(plain).ok()?;
                encoder.finish().ok()
            }
            Self::Zstd => zstd::bulk::compress(plain, level.unwrap_or(zstd::DEFAULT_COMPRESSION_LEVEL)).ok(),
        }
    }

    /// `None` if the bytes are not compressed.
    pub(super) fn inflate(self, deflated: &[u8]) -> Result<Option<Vec<u8>>> {
        self.inflate_within(deflated, MAX_INFLATED_BYTES)
    }

    pub(super) fn inflate_within(self, deflated: &[u8], limit: usize) -> Result<Option<Vec<u8>>> {
        let inflated = match self {
            Self::None => return Ok(None),
            Self::Gzip => read_within(flate2::bufread::MultiGzDecoder::new(deflated), limit),
            Self::Snappy => inflate_snappy(deflated, limit),
            Self::Lz4 if after_lz4_frame(deflated).is_none_or(|rest| !rest.is_empty()) => {
                Err(io::Error::other("it is not one whole frame"))
            }
            Self::Lz4 => read_within(lz4_flex::frame::FrameDecoder::new(deflated), limit),
            Self::Zstd => zstd::Decoder::with_buffer(deflated).and_then(|decoder| read_within(decoder, limit)),
        };
        inflated.map(Some).map_err(|error| match error.kind() {
            io::ErrorKind::FileTooLarge => ErrorKind::RecordTooLarge
                .error(format!("the batch inflates to more than {limit} bytes; send smaller batches")),
            _ => corrupt(format_args!("its {self:?} data does not inflate: {error}")),
        })
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|(_, name)| name.eq_ignore_ascii_case(text));
        let unknown = || invalid(format!("{text:?} is not a codec; use none, gzip, snappy, lz4 or zstd"));
        known.map(|(codec, _)| codec).ok_or_else(unknown)
    }
}

fn read_within(decoder: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    decoder.take(limit as u64 + 1).read_to_end(&mut plain)?;
    if plain.len() > limit { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(plain) }
}

/// What follows the first frame, if that is whole. The decoder takes a frame that is cut off between blocks, and stops
/// at an empty block or at the frame's end. Kafka's readers do not, and could never get past such a batch.
fn after_lz4_frame(deflated: &[u8]) -> Option<&[u8]> {
    let flags = *deflated.strip_prefix(LZ4_MAGIC)?.first()?;
    let optional = |bit: u8, len: usize| if flags & (1 << bit) == 0 { 0 } else { len };
    let dictionary = optional(0, 4);
    let checksum = optional(2, 4);
    let size = optional(3, 8);
    let block_checksum = optional(4, 4);
    let mut blocks = deflated.get(LZ4_MAGIC.len() + 3 + size + dictionary..)?;
    loop {
        let (header, rest) = blocks.split_first_chunk()?;
        // The top bit says whether the block is compressed.
        match (u32::from_le_bytes(*header), u32::from_le_bytes(*header) & (u32::MAX >> 1)) {
            (0, _) => return rest.get(checksum..),
            (_, 0) => return None,
            (_, len) => blocks = rest.get(len as usize + block_checksum..)?,
        }
    }
}

fn inflate_snappy(deflated: &[u8], limit: usize) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    let mut append = |block: &[u8]| {
        let at = plain.len();
        let len = snap::raw::decompress_len(block)?;
        if len > limit - at {
            return Err(io::Error::from(io::ErrorKind::FileTooLarge));
        }
        // Snappy's longest copy makes 64 bytes of three, so a higher claim is false, and is given no memory.
        if len / 22 > block.len() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        plain.resize(at + len, 0);
        snap::raw::Decoder::new().decompress(block, &mut plain[at..])?;
        Ok(())
    };
    if let Some(framed) = deflated.strip_prefix(XERIAL_MAGIC) {
        let mut blocks = framed.get(8..).ok_or(io::ErrorKind::UnexpectedEof)?;
        while !blocks.is_empty() {
            let (len, rest) = blocks.split_first_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
            let (block, rest) =
                rest.split_at_checked(u32::from_be_bytes(*len) as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
            append(block)?;
            blocks = rest;
        }
    } else {
        append(deflated)?;
    }
    Ok(plain)
}
