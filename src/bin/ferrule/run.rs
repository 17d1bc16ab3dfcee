//! `ferrule run`: sets the environment and becomes the command.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus};

use crate::options::Options;
use crate::requirements::Requirements;
use crate::signals::{self, Signals};
use crate::{Failure, library};
use ferrule::host::fd;
use ferrule::host::log::Level;
use ferrule::host::profile::Profile;
use ferrule::host::settings::{Faults, Settings};
use ferrule::link::cluster;
use ferrule::verbs::Adversary;

/// What a sanitizer's runtime must be told before it runs a program with our library.
const SANITIZER_OPTIONS: [(&str, &str); 2] = [
    // It fears that a preloaded library hides its hooks. Ours pass each call on.
    ("ASAN_OPTIONS", "verify_asan_link_order=0"),
    // With our thread every fork is a threaded program's, whose child it would forbid a thread.
    ("TSAN_OPTIONS", "die_after_fork=0"),
];

#[derive(clap::Args)]
pub struct Run {
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    requirements: Requirements,
    #[command(flatten)]
    options: Options,
}

impl Run {
    pub fn execute(self) -> Result<(), Failure> {
        exec(&self.command, self.options.apply()?, &self.requirements, &[])
    }
}

/// Variables and their values.
pub type Variables = Vec<(OsString, OsString)>;

/// Becomes the command, with Ferrule preloaded and `variables` set. With anything to check afterwards,
/// it stays as its parent.
pub fn exec(
    words: &[OsString],
    settings: Settings,
    requirements: &Requirements,
    variables: &[(&str, String)],
) -> Result<(), Failure> {
    let (program, arguments) = words.split_first().ok_or("no command was given")?;
    let mut command = Command::new(program);
    command.envs(environment(&settings, &library::find()?)?).envs(variables.iter().cloned());
    command.args(arguments);
    command.envs(seed_variable(&settings, env::var_os(cluster::VARIABLE).is_some()));
    let watchers = requirements.begin()?;
    match watchers.variables() {
        none if none.is_empty() => Err(cannot_run(program, &command.exec())),
        variables => watchers.end_as(supervise(command.envs(variables))?),
    }
}

/// One seed repeats the choices of all a command's processes. A cluster has one for faults already.
pub fn seed_variable(settings: &Settings, is_cluster: bool) -> Option<(OsString, OsString)> {
    let is_needed = settings.adversarial || settings.faults.any() && !is_cluster;
    let seed = (is_needed && settings.seed.is_none()).then(Faults::fresh_seed)?;
    if settings.adversarial && settings.log != Level::Off {
        eprintln!("ferrule: {}", Adversary::announcement(seed));
    }
    Some(("FERRULE_SEED".into(), seed.to_string().into()))
}

/// Runs the command to its end, and passes signals on to it.
fn supervise(command: &mut Command) -> Result<ExitStatus, Failure> {
    let signals = Signals::catch()?;
    signals.prepare(command);
    let mut child = command.spawn().map_err(|error| cannot_run(command.get_program(), &error))?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        fd::poll(&mut [signals.readable()], None);
        if let Some(caught) = signals.take()
            && caught.signal != libc::SIGCHLD
            && !caught.is_from_terminal
        {
            signals::send(child.id() as i32, caught.signal);
        }
    }
}

/// With the status that a shell gives.
pub fn cannot_run(program: &OsStr, error: &io::Error) -> Failure {
    let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
    Failure { message: format!("cannot run {}: {error}", program.display()), status }
}

/// What a command needs beyond our own environment, in order to have Ferrule.
pub fn environment(settings: &Settings, library: &Path) -> Result<Variables, Failure> {
    let mut variables = preload(library)?;
    let mut set = |name: &str, value: &OsStr| variables.push((name.into(), value.into()));
    // The command may change its folder before it starts others.
    for (name, absolute) in [
        ("FERRULE_STATS_DIR", &settings.stats_dir),
        ("FERRULE_TRACE", &settings.trace),
        ("FERRULE_PCAP", &settings.pcap),
        ("FERRULE_UET_KEY", &settings.uet_key_file),
    ] {
        absolute.iter().for_each(|path| set(name, path.as_ref()));
    }
    for (name, value) in variables_for(&settings.profile) {
        set(name, value.as_ref());
    }
    for (variable, ours) in SANITIZER_OPTIONS {
        // The last value of an option counts, so the user's come last.
        let theirs = env::var_os(variable).unwrap_or_default();
        if !theirs.as_bytes().starts_with(ours.as_bytes()) {
            set(variable, &[ours.as_ref(), &*theirs].join(OsStr::new(":")));
        }
    }
    Ok(variables)
}

/// What a command needs in order to have this profile.
pub fn variables_for(profile: &Profile) -> Vec<(&'static str, String)> {
    const MELLANOX: u16 = 0x15b3;
    const UCX_SPECS: &str = "UCX_IB_DEVICE_SPECS";
    // A path is absolute by now, for a command that changes its folder.
    let mut variables = Vec::from_iter(profile.source.clone().map(|it| ("FERRULE_LIKE", it)));
    // Before 1.13, UCX chooses mlx5's direct verbs by the PCI ids alone. An entry without flags
    // overrules its own table. The first that matches counts, so the user's come first.
    let ours = format!("{MELLANOX:#x}:{:#x}:Ferrule", profile.pci.device);
    let theirs = env::var(UCX_SPECS).unwrap_or_default();
    if profile.pci.vendor == MELLANOX && !theirs.contains(&ours) {
        variables.push((UCX_SPECS, format!("{theirs},{ours}").trim_start_matches(',').into()));
    }
    variables
}

/// Adds the library to `LD_PRELOAD`, behind those that the user has put there.
pub fn preload(library: &Path) -> Result<Variables, Failure> {
    let mut variables = Variables::new();
    let is_separator = |byte: &u8| b" :".contains(byte);
    let path = library.as_os_str().as_bytes();
    let mut name = path;
    if path.iter().any(is_separator) {
        // LD_PRELOAD has no quoting, but the search path may hold a space.
        if path.contains(&b':') {
            return Err(format!("cannot preload {}: it has a colon", library.display()).into());
        }
        let mut search_path = OsString::from(library.parent().unwrap_or(library));
        if let Some(rest) = env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
            search_path.extend([":".into(), rest]);
        }
        variables.push(("LD_LIBRARY_PATH".into(), search_path));
        name = library::NAME.as_bytes();
    }

    // A Ferrule from an outer `ferrule run` gives way: a process must not hold two.
    let inherited = env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut entries: Vec<&[u8]> = inherited.as_bytes().split(is_separator).collect();
    entries.retain(|entry| {
        !entry.is_empty() && !library::is_library(OsStr::from_bytes(entry).as_ref())
    });
    entries.push(name);
    variables.push(("LD_PRELOAD".into(), OsString::from_vec(entries.join(&b':'))));
    Ok(variables)
}
