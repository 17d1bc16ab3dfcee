//! Every access to memory that can change under us: the application's, and shared rings.
//!
//! No Rust slice of such memory is ever made. A [`Region`] is a checked range of it; a
//! [`Source`] or [`Dest`] is a borrowed part that can only be copied from or to.

mod region;
mod span;

pub use region::Region;
pub use span::{Dest, Source};
