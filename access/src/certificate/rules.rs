//! Rules that make a user's name of a certificate's subject. They are written as Kafka's `ssl.principal.mapping.rules`.

use std::{fmt, str::FromStr};

use rangelog_protocol::{Error, ErrorKind, Result};
use regex::{Captures, Regex};

use super::Subject;

/// A list of `DEFAULT`, `CN` and `RULE:PATTERN/REPLACEMENT/[LU]`. The first that fits a subject gives the name.
#[derive(Clone, Debug)]
pub struct NameRules {
    text: String,
    rules: Vec<Rule>,
}

#[derive(Clone, Debug)]
enum Rule {
    WholeSubject,
    CommonName,
    Rewrite(Rewrite),
}

#[derive(Clone, Debug)]
struct Rewrite {
    /// The pattern from end to end, which decides whether the rule fits.
    whole: Regex,
    pattern: Regex,
    replacement: String,
    change_case: fn(&str) -> String,
}

impl NameRules {
    pub(super) fn apply(&self, subject: &Subject) -> Option<String> {
        self.rules.iter().find_map(|rule| match rule {
            Rule::WholeSubject => Some(subject.text.clone()),
            Rule::CommonName => subject.common_name.clone(),
            Rule::Rewrite(rewrite) => rewrite.apply(&subject.text),
        })
    }
}

impl Default for NameRules {
    fn default() -> Self {
        Self { text: "DEFAULT".to_owned(), rules: vec![Rule::WholeSubject] }
    }
}

impl fmt::Display for NameRules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl FromStr for NameRules {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut rules = Vec::new();
        let mut rest = text.trim();
        while rules.is_empty() || !rest.is_empty() {
            let (rule, after) = first_rule(rest)?;
            rules.push(rule);
            rest = after.trim_start();
        }
        Ok(Self { text: text.to_owned(), rules })
    }
}

/// Also gives what follows the rule's comma.
fn first_rule(text: &str) -> Result<(Rule, &str)> {
    let malformed = || invalid(format!("{text:?} is not a rule; use DEFAULT, CN or RULE:PATTERN/REPLACEMENT/[LU]"));
    let Some(body) = text.strip_prefix("RULE:") else {
        return match up_to_comma(text) {
            ("DEFAULT", rest) => Ok((Rule::WholeSubject, rest)),
            ("CN", rest) => Ok((Rule::CommonName, rest)),
            _ => Err(malformed()),
        };
    };
    let (pattern, rest) = up_to_slash(body).ok_or_else(malformed)?;
    let (replacement, rest) = up_to_slash(rest).ok_or_else(malformed)?;
    let (flag, rest) = up_to_comma(rest);
    let change_case = match flag {
        "" => str::to_owned,
        "L" => str::to_lowercase,
        "U" => str::to_uppercase,
        _ => return Err(malformed()),
    };
    let compile = |pattern: &str| Regex::new(pattern).map_err(|error| invalid(error.to_string()));
    let rewrite = Rewrite {
        pattern: compile(pattern)?,
        whole: compile(&format!("^(?:{pattern})$"))?,
        replacement: replacement.to_owned(),
        change_case,
    };
    Ok((Rule::Rewrite(rewrite), rest))
}

fn up_to_comma(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(',').unwrap_or((text, ""));
    (word.trim_end(), rest)
}

/// Splits at the first slash that no backslash escapes.
fn up_to_slash(text: &str) -> Option<(&str, &str)> {
    let mut is_escaped = false;
    let at = text.find(|character| {
        let is_end = character == '/' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_end
    })?;
    Some((&text[..at], &text[at + 1..]))
}

impl Rewrite {
    /// As in Kafka, the pattern must fit the whole subject, and is then replaced wherever a search finds it.
    fn apply(&self, subject: &str) -> Option<String> {
        let replaced = || self.pattern.replace_all(subject, |found: &Captures<'_>| expanded(&self.replacement, found));
        self.whole.is_match(subject).then(|| (self.change_case)(&replaced()))
    }
}

/// Fills in `$1` and `${name}` as Java does. The `regex` crate would take `$1_x` for a group named `1_x`.
fn expanded(mut replacement: &str, found: &Captures<'_>) -> String {
    let mut name = String::new();
    loop {
        if let Some((group, rest)) = replacement.strip_prefix('$').and_then(|rest| group_at(rest, found)) {
            name.push_str(group);
            replacement = rest;
            continue;
        }
        let mut characters = replacement.strip_prefix('\\').unwrap_or(replacement).chars();
        let Some(literal) = characters.next() else { return name };
        name.push(literal);
        replacement = characters.as_str();
    }
}

/// The text of the group that `text` begins by naming, and what follows. A number is as long as a group's can be.
fn group_at<'a, 'b>(text: &'a str, found: &Captures<'b>) -> Option<(&'b str, &'a str)> {
    let (group, rest) = match text.strip_prefix('{') {
        Some(text) => text.split_once('}').map(|(name, rest)| (found.name(name), rest))?,
        None => {
            let digits = text.bytes().take_while(u8::is_ascii_digit).count();
            (1..=digits).rev().find_map(|length| {
                let number = text[..length].parse().ok().filter(|&number| number < found.len())?;
                Some((found.get(number), &text[length..]))
            })?
        }
    };
    Some((group.map_or("", |group| group.as_str()), rest))
}

fn invalid(message: String) -> Error {
    ErrorKind::InvalidArgument.error(message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(rules: &str, subject: &str) -> Option<String> {
        rules.parse::<NameRules>().unwrap().apply(&Subject::of(&subject.parse().unwrap()))
    }

    #[test]
    fn the_first_rule_that_fits_the_whole_subject_gives_the_name() {
        let rules = "RULE:^CN=(.*?),OU=Services$/$1/, RULE:CN=(.*),OU=(.{1,3})/$1@$2/L,\n CN , DEFAULT";
        assert_eq!(name(rules, "CN=Billing,OU=Services").as_deref(), Some("Billing"));
        assert_eq!(name(rules, "CN=Ann,OU=OPS").as_deref(), Some("ann@ops"));
        assert_eq!(name(rules, "CN=Ann,OU=Operations").as_deref(), Some("Ann"));
        assert_eq!(name(rules, "O=Acme").as_deref(), Some("O=Acme"));
        assert_eq!(name("RULE:CN=app/app/", "CN=app,O=Other"), None);
    }

    #[test]
    fn a_replacement_means_what_it_does_in_java() {
        for (replacement, expected) in
            [("$1_x", "a/b_x"), ("$12", "a/b2"), ("$4", "$4"), (r"\$1\/", "$1/"), ("${cn}s", "a/bs"), ("$0", "CN=a/b")]
        {
            let rule = format!(r"RULE:^CN=(?<cn>a\/b)$/{replacement}/");
            assert_eq!(name(&rule, "CN=a/b").as_deref(), Some(expected), "{replacement}");
        }
    }

    #[test]
    fn what_is_no_list_of_rules_is_refused() {
        for text in ["", "cn", "RULE:CN=(.*)/$1", "RULE:a/b/X", "RULE:(/b/", "RULE:a)(b/c/", "RULE:(?=a)/b/", "CN,,CN"]
        {
            assert!(text.parse::<NameRules>().is_err(), "{text}");
        }
    }
}
