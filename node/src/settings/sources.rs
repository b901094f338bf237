//! Gathers settings from the file, the environment and the flags, each overriding the one before.

use std::{ffi::OsString, path::PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, error::ErrorKind, value_parser};
use rangelog_protocol::{Result, access::Password};

use super::{Settings, file, find, invalid, table::TABLE};

const ADMIN_PASSWORD: &str = "RANGELOG_ADMIN_PASSWORD";
const EXAMPLES: &str = "

Examples:
  rangelog serve
  rangelog serve --config /etc/rangelog/rangelog.toml --set log.format=json";

/// A `KEY=VALUE` of `--set`, known to be valid.
#[derive(Clone, Debug)]
pub(crate) struct Override {
    key: &'static str,
    value: String,
}

impl Override {
    /// Reads `--set` for `dev`, which chooses its nodes' addresses and directories, so only their tuning may be set.
    pub(crate) fn tuning(text: &str) -> Result<Self> {
        let given = Self::any(text)?;
        match find(given.key)?.flag {
            Some(_) => Err(invalid(format!("{} is chosen for each node; to choose it, use `serve`", given.key))),
            None => Ok(given),
        }
    }

    fn any(text: &str) -> Result<Self> {
        let (key, value) =
            text.split_once('=').ok_or_else(|| invalid("it has no '='; write it like reconcile.interval=500ms"))?;
        Self::checked(key, value)
    }

    /// Checking while flags are parsed makes a bad one a wrong call, reported as any other is.
    fn checked(key: &str, value: &str) -> Result<Self> {
        let setting = find(key)?;
        (setting.set)(&mut Settings::default(), value)?;
        Ok(Self { key: setting.key, value: value.to_owned() })
    }
}

/// The flags of `serve`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Flags {
    pub config: Option<PathBuf>,
    /// In rising order of precedence.
    pub overrides: Vec<Override>,
}

impl Flags {
    /// The settings that result. `variable` looks up the environment; variables that name no setting are never seen.
    pub(crate) fn settings(&self, variable: impl Fn(&str) -> Option<OsString>) -> Result<Settings> {
        // Compose files and templates leave a variable empty to say that it is not set.
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let mut settings = Settings::default();
        if let Some(path) = self.config.clone().or_else(|| variable("RANGELOG_CONFIG").map(PathBuf::from)) {
            file::apply(&mut settings, &path)?;
        }
        for setting in TABLE {
            let name = setting.variable();
            let Some(value) = variable(&name) else { continue };
            let text = value.to_str().ok_or_else(|| invalid(format!("{value:?} is not UTF-8")));
            text.and_then(|text| (setting.set)(&mut settings, text)).map_err(|error| error.context(name))?;
        }
        if let Some(value) = variable(ADMIN_PASSWORD) {
            let password = value.into_string().map_err(|_| invalid("it is not UTF-8")).and_then(Password::new);
            settings.security.admin_password = Some(password.map_err(|error| error.context(ADMIN_PASSWORD))?);
        }
        self.overrides.iter().try_for_each(|Override { key, value }| settings.set(key, value))?;
        Ok(settings)
    }
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        let defaults = Settings::default();
        let mut command = command.args_override_self(true);
        let mut tuning = "Settings for --set, the file, or variables such as RANGELOG_RECONCILE_INTERVAL:".to_owned();
        for setting in TABLE {
            let default = (setting.get)(&defaults);
            let default = if default.is_empty() { default } else { format!(" [default: {default}]") };
            let help = format!("{}{default}", setting.meaning.trim_end_matches('.'));
            match setting.flag {
                Some((flag, value)) => {
                    let flag = Arg::new(setting.key).long(flag).help(help);
                    let flag = match value {
                        "" => {
                            flag.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true")
                        }
                        _ => flag.value_name(value),
                    };
                    let flag = flag.action(if setting.is_list() { ArgAction::Append } else { ArgAction::Set });
                    command = command.arg(flag.value_parser(|text: &str| Override::checked(setting.key, text)));
                }
                None => tuning += &format!("\n  {:<31}{help} [{}]", setting.key, (setting.accepts)()),
            }
        }
        let config = Arg::new("config").long("config").value_name("FILE.toml").value_parser(value_parser!(PathBuf));
        let set = Arg::new("set").long("set").value_name("KEY=VALUE").action(ArgAction::Append);
        command
            .arg(config.help("A file of settings. Flags beat RANGELOG_* variables, which beat the file"))
            .arg(set.value_parser(Override::any).help("Any setting; may be repeated"))
            .after_help(tuning + EXAMPLES)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut overrides: Vec<_> = matches.get_many::<Override>("set").into_iter().flatten().cloned().collect();
        for (key, (flag, _)) in TABLE.iter().filter_map(|setting| Some((setting.key, setting.flag?))) {
            let Some(given) = matches.get_many::<Override>(key) else { continue };
            // The values of a repeated flag make one list, and are checked as one.
            let list = given.map(|given| given.value.as_str()).collect::<Vec<_>>().join(",");
            let wrong = |error| clap::Error::raw(ErrorKind::ValueValidation, format!("--{flag}: {error}"));
            overrides.push(Override::checked(key, &list).map_err(wrong)?);
        }
        Ok(Self { config: matches.get_one("config").cloned(), overrides })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
