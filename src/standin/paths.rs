//! Where a path leads, if the tree's top folders lay at their places in `/sys` and `/dev`.
//!
//! Most paths that get here are not ours. So nothing allocates until one reaches a top folder, or
//! the PCI bus.
//! A hook may be running on a small signal stack, so nothing recurses and no path is moved.

use super::sysfs::TOPS;
use super::{pci, tree};
use arrayvec::ArrayVec;
use rustix::fs;
use rustix::io::Errno;
use std::ffi::{CStr, c_int};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Far less than PATH_MAX, for the sake of the stack.
pub const MAX_PATH: usize = 512;
const MAX_LINKS: u32 = 8;

pub type Path = ArrayVec<u8, MAX_PATH>;

/// Fills the empty `place` with the real path to use for `path`. `None` if that has nothing to do with
/// the tree. A link at its end is left to the kernel. `is_public` is [`Walk`]'s, before and after.
pub fn locate(
    (at, path): (c_int, &[u8]),
    is_public: &mut bool,
    root: &dyn Fn() -> Option<PathBuf>,
    place: &mut Path,
) -> Option<()> {
    if !path.starts_with(b"/") {
        folder_of(at, place)?;
    }
    if place.as_slice() == b"/" {
        place.clear();
    }
    let (has_moved, is_stuck, links) = Default::default();
    let mut walk = Walk { place, root, is_public: *is_public, has_moved, is_stuck, links };
    walk.follow(path)?;
    if walk.place.is_empty() || path.ends_with(b"/") {
        walk.place.try_push(b'/').ok()?;
    }
    *is_public = walk.is_public;
    (walk.has_moved || tree::public_part(walk.place).is_some()).then_some(())
}

/// Fills the empty `folder` with the real path of the one that `at` means to `openat`.
pub fn folder_of(at: c_int, folder: &mut Path) -> Option<()> {
    let mut link = ArrayVec::<u8, 48>::new();
    match at {
        libc::AT_FDCWD => write!(link, "/proc/thread-self/cwd\0").ok()?,
        _ => write!(link, "/proc/thread-self/fd/{at}\0").ok()?,
    }
    folder.try_extend_from_slice(&[0; MAX_PATH]).ok()?;
    let len = read_link(&link, folder).ok()?;
    folder.truncate(len);
    folder.starts_with(b"/").then_some(())
}

/// The top folders that belong in the real folder `path`, each with its name there.
pub fn tops_in(path: &[u8]) -> impl Iterator<Item = &'static str> {
    TOPS.into_iter().filter(move |top| parent(top.as_bytes()) == path)
}

fn find_top(public: &[u8]) -> Option<&'static str> {
    let added = if pci::may_concern(public) { pci::tops() } else { &[] };
    TOPS.into_iter().chain(added.iter().map(String::as_str)).find(|top| top.as_bytes() == public)
}

fn parent(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)]
}

/// Returns the target's length. `path` has its terminator, for which rustix would copy or allocate.
fn read_link(path: &[u8], target: &mut [u8]) -> Result<usize, Errno> {
    let path = CStr::from_bytes_with_nul(path).map_err(|_| Errno::NOENT)?;
    let len = fs::readlinkat_raw(fs::CWD, path, &mut *target)?;
    if len == target.len() { Err(Errno::NAMETOOLONG) } else { Ok(len) }
}

struct Walk<'a> {
    /// A real path without links. The root folder's is empty.
    place: &'a mut Path,
    root: &'a dyn Fn() -> Option<PathBuf>,
    /// The tree was last entered by a public path, so `..` leads back there. Under its real path it is
    /// an ordinary folder, for those who search or remove what lies around it.
    is_public: bool,
    /// The kernel would have gone elsewhere.
    has_moved: bool,
    /// A part is missing, and the kernel is to say so.
    is_stuck: bool,
    links: u32,
}

impl Walk<'_> {
    fn follow(&mut self, path: &[u8]) -> Option<()> {
        // What is left to follow lies from `start` on. A link's target is put before it.
        let (mut text, mut start) = ([0; MAX_PATH], MAX_PATH.checked_sub(path.len())?);
        text[start..].copy_from_slice(path);
        let next_name = |text: &[u8], from: usize| (from..MAX_PATH).find(|&at| text[at] != b'/');
        while let Some(first) = next_name(&text, start) {
            start = (first..MAX_PATH).find(|&at| text[at] == b'/').unwrap_or(MAX_PATH);
            match &text[first..start] {
                name if self.is_stuck => self.push(name)?,
                b"." => {}
                b".." => self.ascend()?,
                name => {
                    if self.descend(name)? && next_name(&text, start).is_some() {
                        let len = self.leave_link(&mut text[..start])?;
                        text.copy_within(..len, start - len);
                        start -= len;
                    }
                }
            }
        }
        Some(())
    }

    fn push(&mut self, name: &[u8]) -> Option<()> {
        self.place.try_push(b'/').ok()?;
        self.place.try_extend_from_slice(name).ok()
    }

    /// The top folder of a tree that this is.
    fn top(&self) -> Option<&'static str> {
        find_top(tree::public_part(self.place)?)
    }

    fn ascend(&mut self) -> Option<()> {
        if let Some(top) = self.top().filter(|_| self.is_public) {
            self.move_to(top.as_bytes())?;
        }
        self.place.truncate(parent(self.place).len());
        Some(())
    }

    fn move_to(&mut self, path: &[u8]) -> Option<()> {
        self.has_moved = true;
        self.place.clear();
        self.place.try_extend_from_slice(path).ok()
    }

    /// Returns whether the new place may be a link.
    fn descend(&mut self, name: &[u8]) -> Option<bool> {
        self.push(name)?;
        if let Some(top) = find_top(self.place) {
            self.move_to((self.root)()?.as_os_str().as_bytes())?;
            self.place.try_extend_from_slice(top.as_bytes()).ok()?;
            self.is_public = true;
            return Some(!TOPS.contains(&top));
        }
        self.is_public &= self.top().is_none();
        // The way to a top folder is open even where `/sys` is not mounted.
        let mut rests = TOPS.iter().filter_map(|top| top.as_bytes().strip_prefix(&self.place[..]));
        Some(!rests.any(|rest| rest.starts_with(b"/")))
    }

    /// If the place is a link, goes to where its target starts. Returns the target's length, or 0.
    fn leave_link(&mut self, target: &mut [u8]) -> Option<usize> {
        self.place.try_push(0).ok()?;
        let found = read_link(self.place, target);
        self.place.pop();
        match found {
            Ok(len) if self.links < MAX_LINKS => {
                self.links += 1;
                match target[0] {
                    b'/' => self.place.clear(),
                    _ => self.ascend()?,
                }
                return Some(len);
            }
            Err(Errno::INVAL) => {}
            _ => self.is_stuck = true,
        }
        Some(0)
    }
}
