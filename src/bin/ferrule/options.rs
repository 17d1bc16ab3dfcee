//! The library's settings as command-line options: `--link udp` is `FERRULE_LINK=udp`.

use crate::{Failure, outputs};
use clap::{Arg, ArgMatches, Command};
use ferrule::host::interfaces::DeviceInfo;
use ferrule::host::settings::{self, Setting, Settings};
use ferrule::host::trace;
use std::env;
use std::path::PathBuf;

/// The settings that were given as options, as variables and their values.
pub struct Options(Vec<(String, String)>);

impl Options {
    /// Puts the options into this process's environment, where the library and any program that
    /// we run will find them. Interfaces are not looked at: a program may move to another namespace.
    pub fn apply(&self) -> Result<Settings, Failure> {
        for (name, value) in &self.0 {
            // SAFETY: the command has not started a thread yet.
            unsafe { env::set_var(name, value) };
        }
        let parsed = settings::parse(settings::environment());
        if !parsed.errors.is_empty() {
            return Err(Failure { message: parsed.errors.join("\nferrule: "), status: 2 });
        }
        let mut settings = parsed.settings;
        outputs::check(&settings)?;
        let is_new = |path: &&mut PathBuf| env::var_os(trace::CHOSEN).is_none_or(|it| it != **path);
        if let Some(path) = settings.trace.as_mut().filter(is_new) {
            *path = trace::file_for_run(path).map_err(|it| outputs::refusal("trace", path, &it))?;
            for name in ["FERRULE_TRACE", trace::CHOSEN] {
                // SAFETY: as above.
                unsafe { env::set_var(name, &path) };
            }
        }
        Ok(settings)
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }
}

/// The number of the device that `--ib-dev` names, or of the first.
pub fn find_device(devices: &[DeviceInfo], name: Option<&str>) -> Result<usize, Failure> {
    let found = devices.iter().position(|device| name.is_none_or(|name| device.name == name));
    let name = name.unwrap_or("at all");
    Ok(found.ok_or_else(|| format!("there is no device {name}; see `ferrule info`"))?)
}

/// The option of a setting. The last that is given counts.
pub fn argument(&Setting { option, value_name, help, .. }: &Setting) -> Arg {
    Arg::new(option).long(option).value_name(value_name).help(help).overrides_with(option)
}

impl clap::Args for Options {
    fn augment_args(command: Command) -> Command {
        let option = |setting: &Setting| {
            argument(setting)
                .help(format!("{} [env: {}]", setting.help, setting.variable()))
                .help_heading("Settings")
        };
        command.args(settings::ALL.iter().map(option))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Options {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |setting: &Setting| {
            Some((setting.variable(), matches.get_one::<String>(setting.option)?.clone()))
        };
        Ok(Self(settings::ALL.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
