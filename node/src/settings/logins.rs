//! The kinds of value that the settings for certificates and tokens take.

use rangelog_access::{KeySource, NameRules};
use rangelog_protocol::Result;

use super::values::Kind;

pub(super) struct Rules;

impl Kind<NameRules> for Rules {
    fn parse(&self, text: &str) -> Result<NameRules> {
        text.parse()
    }

    fn format(&self, rules: &NameRules) -> String {
        rules.to_string()
    }

    fn accepts(&self) -> String {
        "a list of DEFAULT, CN and RULE:PATTERN/REPLACEMENT/[LU]".to_owned()
    }
}

pub(super) struct FileOrUrl;

impl Kind<KeySource> for FileOrUrl {
    fn parse(&self, text: &str) -> Result<KeySource> {
        text.parse()
    }

    fn format(&self, source: &KeySource) -> String {
        source.to_string()
    }

    fn accepts(&self) -> String {
        "a file's path, or a URL".to_owned()
    }
}

/// Text that is compared with a token's, exactly as it is.
pub(super) struct Exact;

impl Kind<String> for Exact {
    fn parse(&self, text: &str) -> Result<String> {
        Ok(text.to_owned())
    }

    fn format(&self, text: &String) -> String {
        text.clone()
    }

    fn accepts(&self) -> String {
        "text".to_owned()
    }
}

/// Several such, with commas between them.
pub(super) struct AnyOf;

impl Kind<Vec<String>> for AnyOf {
    fn parse(&self, text: &str) -> Result<Vec<String>> {
        Ok(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect())
    }

    fn format(&self, items: &Vec<String>) -> String {
        items.join(",")
    }

    fn accepts(&self) -> String {
        "NAME,...".to_owned()
    }
}
