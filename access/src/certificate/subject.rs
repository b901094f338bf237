//! A certificate's subject as Kafka spells it, so that the names in a cluster's ACLs can be moved here as they are.
//!
//! That is Java's reading of RFC 2253. Other libraries know more keywords and escape fewer characters.

use x509_cert::{
    attr::AttributeTypeAndValue,
    der::{Any, Encode, Tag, Tagged},
    name::Name,
};

const COMMON_NAME: &str = "2.5.4.3";
/// Any other attribute, `emailAddress` included, is written as its number and the hexadecimal of its DER.
const KEYWORDS: [(&str, &str); 9] = [
    (COMMON_NAME, "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

pub(super) struct Subject {
    /// Such as `CN=billing,O=Acme`. A certificate stores these parts in the opposite order.
    pub text: String,
    /// The first in `text`, which is the most specific, without escapes.
    pub common_name: Option<String>,
}

impl Subject {
    pub fn of(name: &Name) -> Self {
        let mut parts = Vec::from_iter(name.iter_rdn().map(|part| Vec::from_iter(part.iter().map(spelled)).join("+")));
        parts.reverse();
        let common_name = name.iter().filter(|attribute| attribute.oid.to_string() == COMMON_NAME).last();
        Self { text: parts.join(","), common_name: common_name.and_then(|attribute| text_of(&attribute.value)) }
    }
}

fn spelled(attribute: &AttributeTypeAndValue) -> String {
    let number = attribute.oid.to_string();
    let keyword = KEYWORDS.into_iter().find(|(known, _)| *known == number).map(|(_, keyword)| keyword);
    if let Some((keyword, text)) = keyword.zip(text_of(&attribute.value)) {
        return format!("{keyword}={}", escaped(&text));
    }
    let der = attribute.value.to_der().expect("it was read from DER");
    format!("{}=#{}", keyword.unwrap_or(&number), String::from_iter(der.iter().map(|byte| format!("{byte:02x}"))))
}

fn text_of(value: &Any) -> Option<String> {
    let bytes = value.value();
    match value.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String => String::from_utf8(bytes.to_vec()).ok(),
        Tag::TeletexString => Some(bytes.iter().copied().map(char::from).collect()),
        Tag::BmpString => match bytes.as_chunks() {
            (units, []) => char::decode_utf16(units.iter().copied().map(u16::from_be_bytes)).map(Result::ok).collect(),
            _ => None,
        },
        _ => None,
    }
}

fn escaped(text: &str) -> String {
    let between_spaces = text.len() - text.trim_start_matches(' ').len()..text.trim_end_matches(' ').len();
    let mut escaped = String::new();
    for (at, character) in text.char_indices() {
        if r#",=+<>#;"\"#.contains(character) || !between_spaces.contains(&at) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(text: &str) -> Subject {
        Subject::of(&text.parse().unwrap())
    }

    #[test]
    fn a_subject_is_spelled_as_java_spells_it() {
        for (given, spelled) in [
            ("CN=billing,OU=Pay,O=Acme Inc,L=Köln,ST=NRW,C=DE", "CN=billing,OU=Pay,O=Acme Inc,L=Köln,ST=NRW,C=DE"),
            ("CN=app+UID=7,DC=example", "CN=app+UID=7,DC=example"),
            (r"CN=a\,O\=b #1,O=\ x\ ", r"CN=a\,O\=b \#1,O=\ x\ "),
            ("emailAddress=a@b,CN=app", "1.2.840.113549.1.9.1=#1603614062,CN=app"),
            ("2.5.4.3=#1e0400e40062,2.5.4.10=#1401e4,2.5.4.11=#020107", "CN=äb,O=ä,OU=#020107"),
        ] {
            assert_eq!(subject(given).text, spelled);
        }
    }

    #[test]
    fn the_common_name_is_the_most_specific_one_and_no_text_can_pose_as_it() {
        assert_eq!(subject(r"CN=Doe\, J,CN=Users,DC=example").common_name.as_deref(), Some("Doe, J"));
        assert_eq!(subject(r"O=x\,CN\=admin").common_name, None);
    }
}
