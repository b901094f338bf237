//! Reads a TOML file as keys and text.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read},
    path::Path,
};

use rangelog_protocol::Result;
use toml::{Table, Value};

use super::{Settings, find, invalid};

/// Far more than any settings need. It stops a wrong path, such as a device's, from filling memory.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Applies the file at `path`.
pub(super) fn apply(settings: &mut Settings, path: &Path) -> Result<()> {
    let applied = read(path).and_then(|text| apply_text(settings, &text));
    applied.map_err(|error| error.context(format_args!("settings file {path:?}")))
}

fn read(path: &Path) -> Result<String> {
    let wrong_path = |why: String| invalid(format!("{why}; check the path in --config or RANGELOG_CONFIG"));
    let mut file = File::open(path).map_err(|error| wrong_path(error.to_string()))?.take(MAX_FILE_BYTES + 1);
    match io::read_to_string(&mut file) {
        _ if file.limit() == 0 => Err(wrong_path("it is larger than 1MiB".to_owned())),
        Err(error) if error.kind() != io::ErrorKind::InvalidData => Err(wrong_path(error.to_string())),
        // TOML has no NULs. UTF-16 without a byte-order mark is full of them, and would otherwise pass for UTF-8.
        Ok(text) if !text.contains('\0') => Ok(text),
        _ => Err(invalid("it is not UTF-8; save it as UTF-8")),
    }
}

fn apply_text(settings: &mut Settings, text: &str) -> Result<()> {
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let index = before.matches('\n').count();
        // Quoting the line reveals what an editor hides, such as a no-break space. The parser skips a byte-order mark.
        let line = text.strip_prefix('\u{feff}').unwrap_or(text).lines().nth(index).unwrap_or_default();
        let line: String = line.chars().take(60).collect();
        invalid(format!(
            "line {}, {line:?}, is not TOML: {}; write one `key = value` a line, with text in quotes, like \"5s\"",
            index + 1,
            error.message()
        ))
    })?;
    let mut entries = BTreeMap::new();
    flatten("", &table, &mut entries)?;
    entries.iter().try_for_each(|(key, value)| settings.set(key, value))
}

/// Gives `[reconcile] batch`, `reconcile.batch` and `"reconcile.batch"` the same key.
fn flatten(prefix: &str, table: &Table, entries: &mut BTreeMap<&'static str, String>) -> Result<()> {
    for (name, value) in table {
        let path = format!("{prefix}{name}");
        match (find(&path), value) {
            (Err(_), Value::Table(inner)) => flatten(&format!("{path}."), inner, entries)?,
            (setting, _) => {
                let setting = setting?;
                let key = setting.key;
                let text = if key == "peers" || setting.is_list() { list(value) } else { scalar(value) };
                let wrong = || invalid(format!("{key} cannot take this {}; write text in quotes", value.type_str()));
                if entries.insert(key, text.ok_or_else(wrong)?).is_some() {
                    return Err(invalid(format!("{key} is set twice; remove one")));
                }
            }
        }
    }
    Ok(())
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Float(number) => Some(number.to_string()),
        Value::Boolean(on) => Some(on.to_string()),
        Value::Datetime(_) | Value::Array(_) | Value::Table(_) => None,
    }
}

/// Writes a table or an array as a flag would have it: `1=a:7401,2=b:7401`.
fn list(value: &Value) -> Option<String> {
    let items: Option<Vec<String>> = match value {
        Value::Array(items) => items.iter().map(scalar).collect(),
        Value::Table(items) => items.iter().map(|(key, item)| Some(format!("{key}={}", scalar(item)?))).collect(),
        _ => return scalar(value),
    };
    Some(items?.join(","))
}
