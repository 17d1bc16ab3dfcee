//! The layout of netlink messages and their attributes.

use zerocopy::{FromBytes, Immutable, IntoBytes};

const ALIGNMENT: usize = 4;
/// The rest of an attribute's type are flags.
const TYPE_MASK: u16 = libc::NLA_TYPE_MASK as u16;

/// `struct nlmsghdr`
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub len: u32,
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    pub port: u32,
}

/// Takes a record of `len` bytes and its padding from the front, and gives what follows its header.
fn take<'a>(bytes: &mut &'a [u8], header_len: usize, len: usize) -> Option<&'a [u8]> {
    let body = bytes.get(header_len..len)?;
    *bytes = bytes.get(len.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
    Some(body)
}

/// The messages of a datagram, up to the first that is malformed.
pub fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        Some((header, take(&mut bytes, size_of::<Header>(), header.len as usize)?))
    })
}

/// Each attribute's type and value, up to the first that is malformed.
pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let (header @ [len, kind], _) = <[u16; 2]>::read_from_prefix(bytes).ok()?;
        Some((kind & TYPE_MASK, take(&mut bytes, size_of_val(&header), len.into())?))
    })
}

pub fn attribute(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
}

/// An attribute that is exactly a `T`.
pub fn value<T: FromBytes>(bytes: &[u8], wanted: u16) -> Option<T> {
    T::read_from_bytes(attribute(bytes, wanted)?).ok()
}

/// Puts a message together.
pub struct Builder(Vec<u8>);

impl Builder {
    /// The header's length is filled in by `finish`.
    pub fn new(header: Header) -> Self {
        Self(header.as_bytes().to_vec())
    }

    pub fn push(&mut self, value: &(impl IntoBytes + Immutable + ?Sized)) -> &mut Self {
        self.0.extend(value.as_bytes());
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub fn attribute(
        &mut self,
        kind: u16,
        value: &(impl IntoBytes + Immutable + ?Sized),
    ) -> &mut Self {
        self.push(&[(size_of::<[u16; 2]>() + size_of_val(value)) as u16, kind]).push(value)
    }

    pub fn string(&mut self, kind: u16, text: &str) -> &mut Self {
        self.attribute(kind, &[text.as_bytes(), b"\0"].concat()[..])
    }

    /// An attribute that holds those which `fill` adds.
    pub fn nested(&mut self, kind: u16, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        let start = self.0.len();
        fill(self.push(&[0, kind]));
        let len = (self.0.len() - start) as u16;
        self.0[start..][..size_of::<u16>()].copy_from_slice(len.as_bytes());
        self
    }

    pub fn finish(mut self) -> Vec<u8> {
        let len = self.0.len() as u32;
        self.0[..size_of::<u32>()].copy_from_slice(len.as_bytes());
        self.0
    }
}
