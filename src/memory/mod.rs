//! Every access to memory that can change under us: the application's, and shared rings.
//!
//! No Rust slice of such memory is ever made. A [`Region`] is a checked range of it; a
//! [`Source`] or [`Dest`] is a borrowed part that can only be copied from or to.
//!
//! We cannot pin the application's pages, so the libc hooks report the calls that give them up, to
//! [`mappings`] and [`heap`]. An allocator or a signal handler may be making such a call, so
//! nothing on that path allocates, and its one lock is held with signals blocked.

mod clmul;
mod copier;
mod folds;
mod gate;
pub mod heap;
mod intervals;
mod loan;
pub mod mappings;
mod on_demand;
mod pages;
mod pull;
mod region;
mod registry;
mod shortcut;
mod span;
mod stack;
mod unmapping;

pub use copier::{Copier, CopyThread};
pub use folds::Folds;
pub use loan::{Borrowed, Guard, Incoming, Lender, Loan, Recalled, Stamp};
pub use on_demand::Hole;
#[cfg(any(test, fuzzing))]
pub use on_demand::Paged;
pub use pages::{Call, LostPage};
pub use region::{Region, Unreachable};
pub use shortcut::{CopyRun, ReadShortcut, WriteShortcut};
pub use span::{Chunks, Dest, Source};
pub use unmapping::Unmapping;
