//! Where a path leads, if the tree's top folders lay at their places in `/sys` and `/dev`.
//!
//! Most paths that get here are not ours. So nothing allocates until one reaches a top folder.

use super::sysfs::TOPS;
use super::tree;
use arrayvec::ArrayVec;
use rustix::fs;
use rustix::io::Errno;
use std::ffi::c_int;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// Far less than PATH_MAX, because a hook may be running on a signal stack.
pub const MAX_PATH: usize = 512;
const MAX_LINKS: u32 = 8;

pub type Path = ArrayVec<u8, MAX_PATH>;

/// The real path to use in the place of `path`, or `None` if that has nothing to do with the tree.
/// A link at its end is left to the kernel. `is_public` is [`Walk`]'s, before and after.
pub fn locate(
    (at, path): (c_int, &[u8]),
    is_public: &mut bool,
    root: &dyn Fn() -> Option<PathBuf>,
) -> Option<Path> {
    let place = if path.starts_with(b"/") { Path::new() } else { folder_of(at)? };
    let (has_moved, is_stuck, links) = Default::default();
    let mut walk = Walk { place, root, is_public: *is_public, has_moved, is_stuck, links };
    if walk.place.as_slice() == b"/" {
        walk.place.clear();
    }
    walk.follow(path, false)?;
    if walk.place.is_empty() || path.ends_with(b"/") {
        walk.place.try_push(b'/').ok()?;
    }
    *is_public = walk.is_public;
    (walk.has_moved || tree::public_part(&walk.place).is_some()).then_some(walk.place)
}

/// The real path of the folder that `at` means to `openat`.
pub fn folder_of(at: c_int) -> Option<Path> {
    let mut link = ArrayVec::<u8, 48>::new();
    match at {
        libc::AT_FDCWD => write!(link, "/proc/thread-self/cwd").ok()?,
        _ => write!(link, "/proc/thread-self/fd/{at}").ok()?,
    }
    read_link(&link).ok().filter(|folder| folder.starts_with(b"/"))
}

/// The top folders that belong in the real folder `path`, each with its name there.
pub fn tops_in(path: &[u8]) -> impl Iterator<Item = &'static str> {
    TOPS.into_iter().filter(move |top| parent(top.as_bytes()) == path)
}

fn parent(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)]
}

fn read_link(path: &[u8]) -> Result<Path, Errno> {
    // With its own terminator, since rustix would allocate to add one to a long path.
    let mut name = Path::try_from(path).map_err(|_| Errno::NAMETOOLONG)?;
    name.try_push(0).map_err(|_| Errno::NAMETOOLONG)?;
    let name = std::ffi::CStr::from_bytes_with_nul(&name).map_err(|_| Errno::NOENT)?;
    let mut target = Path::from([0; MAX_PATH]);
    let len = fs::readlinkat_raw(fs::CWD, name, &mut target[..])?;
    target.truncate(len);
    if target.is_full() { Err(Errno::NAMETOOLONG) } else { Ok(target) }
}

struct Walk<'a> {
    /// A real path without links. The root folder's is empty.
    place: Path,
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
    fn follow(&mut self, path: &[u8], follows_last: bool) -> Option<()> {
        if path.starts_with(b"/") {
            self.place.clear();
        }
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).peekable();
        while let Some(name) = names.next() {
            match name {
                _ if self.is_stuck => self.push(name)?,
                b"." => {}
                b".." => self.ascend()?,
                _ => self.descend(name, follows_last || names.peek().is_some())?,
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
        let public = tree::public_part(&self.place)?;
        TOPS.into_iter().find(|top| top.as_bytes() == public)
    }

    fn ascend(&mut self) -> Option<()> {
        if let Some(top) = self.top().filter(|_| self.is_public) {
            (self.place, self.has_moved) = (top.as_bytes().try_into().ok()?, true);
        }
        self.place.truncate(parent(&self.place).len());
        Some(())
    }

    fn descend(&mut self, name: &[u8], follows: bool) -> Option<()> {
        self.push(name)?;
        let rest_of = |top: &&'static str| top.as_bytes().strip_prefix(&self.place[..]);
        if let Some(top) = TOPS.iter().find(|top| rest_of(top) == Some(b"")) {
            self.place = (self.root)()?.as_os_str().as_bytes().try_into().ok()?;
            (self.has_moved, self.is_public) = (true, true);
            return self.place.try_extend_from_slice(top.as_bytes()).ok();
        }
        self.is_public &= self.top().is_none();
        // The way to a top folder is open even where `/sys` is not mounted.
        if !follows || TOPS.iter().filter_map(rest_of).any(|rest| rest.starts_with(b"/")) {
            return Some(());
        }
        match read_link(&self.place) {
            Ok(target) if self.links < MAX_LINKS => {
                self.links += 1;
                self.place.truncate(parent(&self.place).len());
                return self.follow(&target, true);
            }
            Err(Errno::INVAL) => {}
            _ => self.is_stuck = true,
        }
        Some(())
    }
}
