//! A refusal: the errno that the caller gets, and the reason that the user reads.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Boxed, so that a `Result` on the fast path stays one word.
#[derive(Debug)]
pub struct Error(Box<Inner>);

#[derive(Debug)]
struct Inner {
    errno: i32,
    reason: String,
    expected: bool,
}

impl Error {
    #[cold]
    pub fn new(errno: i32, reason: fmt::Arguments<'_>) -> Self {
        Self(Box::new(Inner { errno, reason: reason.to_string(), expected: false }))
    }

    /// A failed system call, with what it was for.
    pub fn system(error: &std::io::Error, doing: fmt::Arguments<'_>) -> Self {
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        let cure = if errno == libc::EFBIG { "; raise `ulimit -f`" } else { "" };
        Self::new(errno, format_args!("{doing}: {error}{cure}"))
    }

    /// Marks a refusal that correct programs provoke, such as a probe for a limit or a feature.
    /// It is explained only at the debug level.
    #[must_use]
    pub fn expected(mut self) -> Self {
        self.0.expected = true;
        self
    }

    /// Names the object that the reason is about.
    #[must_use]
    pub fn about(mut self, object: fmt::Arguments<'_>) -> Self {
        self.0.reason = format!("{object}: {}", self.0.reason);
        self
    }

    pub fn is_expected(&self) -> bool {
        self.0.expected
    }

    pub fn errno(&self) -> i32 {
        self.0.errno
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.reason)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::system(&error, format_args!("a system call failed"))
    }
}

/// `error!(EINVAL, "port {port} does not exist")`
macro_rules! error {
    ($errno:ident, $($reason:tt)+) => {
        $crate::host::Error::new(libc::$errno, format_args!($($reason)+))
    };
}

/// Returns an [`error!`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::host::error!($($error)+))
    };
}

/// Returns an [`error!`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::host::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, error};
