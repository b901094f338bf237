//! A request's parameters, and the page of a list that they choose.

use std::{collections::BTreeMap, str::FromStr};

use rangelog_protocol::{ErrorKind, Result};
use serde_json::{Value, json};

const PAGE_ROWS: usize = 100;

pub(super) struct Query(BTreeMap<String, String>);

impl Query {
    /// An empty parameter counts as missing, as a form sends it for an empty field.
    pub fn parse(text: &[u8]) -> Self {
        Self(form_urlencoded::parse(text).into_owned().filter(|(_, value)| !value.is_empty()).collect())
    }

    /// An empty parameter is kept, since it is more likely a script's unset variable than a wish for the default.
    pub fn parse_strictly(text: &[u8]) -> Self {
        Self(form_urlencoded::parse(text).into_owned().collect())
    }

    pub fn name(&self, key: &str) -> Result<&str> {
        let missing = || ErrorKind::InvalidArgument.error(format!("no {key} is named; add ?{key}=NAME"));
        self.0.get(key).map(String::as_str).ok_or_else(missing)
    }

    pub fn number<T: FromStr>(&self, key: &str) -> Result<Option<T>> {
        let wrong = |_| ErrorKind::InvalidArgument.error(format!("{key} is not a number here; use 0 or more"));
        self.0.get(key).map(|text| without_commas(text.trim()).parse().map_err(wrong)).transpose()
    }

    /// As it was given, spaces and all.
    pub fn exact(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// False if it is missing.
    pub fn flag(&self, key: &str) -> Result<bool> {
        let wrong = |_| ErrorKind::InvalidArgument.error(format!("{key} is true or false"));
        self.0.get(key).map_or(Ok(false), |text| text.trim().parse().map_err(wrong))
    }

    /// Refuses any other parameter, since a misspelt one would give other records than were meant.
    pub fn check_keys(&self, known: &[&str]) -> Result<()> {
        let Some(key) = self.0.keys().find(|key| !known.contains(&key.as_str())) else { return Ok(()) };
        let key: String = key.chars().take(60).collect();
        Err(ErrorKind::InvalidArgument.error(format!("there is no parameter {key:?}; use {}", known.join(", "))))
    }

    /// Empty if it is missing.
    pub fn text(&self, key: &str) -> &str {
        self.0.get(key).map_or("", |text| text.trim())
    }

    pub fn page(&self) -> Result<Page> {
        Ok(Page(self.number("page")?.unwrap_or(0)))
    }
}

/// The pages print a thousand as "1,000". Any other comma stays, so that "1,5" is refused and not taken for 15.
fn without_commas(number: &str) -> String {
    let is_grouped = number.split(',').skip(1).all(|group| group.len() == 3);
    if is_grouped { number.replace(',', "") } else { number.to_owned() }
}

/// A page's number, from 0.
#[derive(Clone, Copy)]
pub(super) struct Page(usize);

impl Page {
    /// This page's rows, and where they stand among all. Past the end it is the last page, since lists shrink.
    pub fn of<T>(self, rows: &[T]) -> (&[T], Value) {
        self.of_first(rows, rows.len())
    }

    /// How many of a list's first rows [`Page::of_first`] needs.
    pub fn rows_needed(self) -> usize {
        self.0.saturating_add(1).saturating_mul(PAGE_ROWS)
    }

    /// As [`Page::of`], given only the first rows of a list that has `total`.
    pub fn of_first<T>(self, rows: &[T], total: usize) -> (&[T], Value) {
        let pages = total.div_ceil(PAGE_ROWS).max(1);
        let page = self.0.min(pages - 1);
        let paging = json!({ "page": page, "pages": pages, "size": PAGE_ROWS, "total": total });
        (rows.chunks(PAGE_ROWS).nth(page).unwrap_or_default(), paging)
    }
}
