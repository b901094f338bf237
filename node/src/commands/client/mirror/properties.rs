//! Reads how to reach a source from a Kafka client's `.properties`, in Java's words or in librdkafka's.
//!
//! Settings that have nothing to do with TLS or SASL are passed over. No message quotes a secret.

use std::{collections::HashMap, fs::File, io::Read, path::Path};

use anyhow::{Context, bail, ensure};
use rangelog_client::MirrorOptions;
use regex::Regex;

use super::stores::{Identity, Store};

/// More than any file of settings or of certificates.
const MAX_BYTES: u64 = 4 << 20;

pub(super) struct Properties(HashMap<String, String>);

impl Properties {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::parse(&contents(path)?)
    }

    fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        // The library's own message may quote the line.
        let malformed =
            |line: Option<usize>| anyhow::anyhow!("line {} has a backslash that is no escape", line.unwrap_or(1));
        java_properties::read(bytes).map(Self).map_err(|error| malformed(error.line_number()))
    }

    /// Adds TLS and a login to `options`, as far as the file asks for them.
    pub fn secure(&self, mut options: MirrorOptions) -> anyhow::Result<MirrorOptions> {
        let (has_tls, has_sasl) = self.protocol()?;
        if has_tls {
            let identification = self.0.get("ssl.endpoint.identification.algorithm");
            let any_host =
                identification.is_some_and(|it| it.trim().is_empty() || it.trim().eq_ignore_ascii_case("none"));
            options = options.tls(self.authorities()?, any_host);
            if let Some(Identity { chain, key }) = self.identity()? {
                options = options.certificate(chain, key);
            }
        }
        if has_sasl {
            let (mechanism, user, password) = self.login()?;
            options = options.sasl(&mechanism, &user, &password);
        }
        Ok(options)
    }

    /// The value of the first of `keys` that has one. Kafka's clients trim values too.
    fn get(&self, keys: &[&str]) -> Option<&str> {
        keys.iter().filter_map(|&key| self.0.get(key)).map(|value| value.trim()).find(|value| !value.is_empty())
    }

    /// Whether it has TLS, and whether SASL.
    fn protocol(&self) -> anyhow::Result<(bool, bool)> {
        let is_about_security = |key: &String| ["ssl.", "sasl.", "security."].iter().any(|word| key.contains(word));
        match self.get(&["security.protocol"]).map(str::to_ascii_uppercase).as_deref() {
            // To guess would send a password in the clear, or fail with a message far from its cause.
            None if self.0.keys().any(is_about_security) => {
                bail!("it has settings of TLS or SASL, but no security.protocol")
            }
            None | Some("PLAINTEXT") => Ok((false, false)),
            Some("SSL") => Ok((true, false)),
            Some("SASL_PLAINTEXT") => Ok((false, true)),
            Some("SASL_SSL") => Ok((true, true)),
            Some(other) => bail!("security.protocol is {other:?}; write PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"),
        }
    }

    /// The mechanism, the user and the password.
    fn login(&self) -> anyhow::Result<(String, String, String)> {
        let offered = "a mirror logs in by PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512, or by a certificate";
        let mechanism = self
            .get(&["sasl.mechanism", "sasl.mechanisms"])
            .with_context(|| format!("it has no sasl.mechanism; {offered}"))?
            .to_ascii_uppercase();
        ensure!(
            mechanism == "PLAIN" || mechanism.starts_with("SCRAM-"),
            "sasl.mechanism is {mechanism:?}, and {offered}"
        );
        let mut jaas = jaas_options(self.get(&["sasl.jaas.config"]).unwrap_or_default());
        ensure!(!jaas.contains_key("tokenauth"), "it has a delegation token, and {offered}");
        let mut part = |name: &str| {
            let key = format!("sasl.{name}");
            let value = jaas.remove(name).or_else(|| self.get(&[&key]).map(str::to_owned));
            let value = value.with_context(|| format!("it has no {name}, in sasl.jaas.config or as {key}"))?;
            ensure!(
                !(value.starts_with("${") && value.ends_with('}')),
                "its {name} is a placeholder; write the value itself"
            );
            Ok(value)
        };
        Ok((mechanism, part("username")?, part("password")?))
    }

    fn authorities(&self) -> anyhow::Result<Vec<Vec<u8>>> {
        let store = self
            .store(&["ssl.truststore.certificates", "ssl.ca.pem"], &["ssl.truststore.location", "ssl.ca.location"])?;
        let Some(store) = store else { return Ok(Vec::new()) };
        store
            .certificates(self.get(&["ssl.truststore.password"]).unwrap_or_default())
            .context("cannot read the truststore")
    }

    fn identity(&self) -> anyhow::Result<Option<Identity>> {
        let chain = self.store(
            &["ssl.keystore.certificate.chain", "ssl.certificate.pem"],
            &["ssl.keystore.location", "ssl.certificate.location"],
        )?;
        let key = self.store(&["ssl.keystore.key", "ssl.key.pem"], &["ssl.key.location"])?;
        let password = self.get(&["ssl.keystore.password"]).unwrap_or_default();
        let key_password = self.get(&["ssl.key.password"]).unwrap_or(password);
        let store = chain.into_iter().chain(key).reduce(Store::and);
        store.map(|store| store.identity(password, key_password)).transpose().context("cannot read the keystore")
    }

    /// What the file holds itself under one of `inline`, or names under one of `locations`.
    fn store(&self, inline: &[&str], locations: &[&str]) -> anyhow::Result<Option<Store>> {
        if let Some(pem) = self.get(inline) {
            return Ok(Some(Store::new(pem.into())));
        }
        let read = |path: &str| {
            contents(Path::new(path)).map(Store::new).with_context(|| format!("cannot read {path:?}, which it names"))
        };
        // By this word librdkafka means the system's authorities.
        self.get(locations).filter(|&path| path != "probe").map(read).transpose()
    }
}

fn contents(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over 4 MiB");
    Ok(bytes)
}

/// The options in `Module required name="value" other=word;`.
fn jaas_options(config: &str) -> HashMap<String, String> {
    let option = Regex::new(r#"([\w.]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s;"']+))"#)
        .expect("a valid pattern");
    let escape = Regex::new(r"\\(.)").expect("a valid pattern");
    let unquoted = |(_, [name, value]): (_, [&str; 2])| (name.to_owned(), escape.replace_all(value, "$1").into_owned());
    option.captures_iter(config).map(|found| unquoted(found.extract())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(file: &str) -> anyhow::Result<(String, String, String)> {
        let properties = Properties::parse(file.as_bytes())?;
        assert_eq!(properties.protocol()?, (true, true), "{file}");
        properties.login()
    }

    #[test]
    fn a_login_is_the_same_however_its_file_is_written() {
        let java = "security.protocol=SASL_SSL\nsasl.mechanism=SCRAM-SHA-512\n\
                    sasl.jaas.config=ScramLoginModule required \\\n  \
                    username=\"move\" \\\n  password=\"a=b; \\\\\"\\u00e9\";\n";
        let spaced = "# old\nsecurity.protocol : sasl_ssl \nsasl.mechanism SCRAM-SHA-512\t\n\
                      sasl.jaas.config=M required password = 'a=b; \"\\u00e9' username=move;";
        let librdkafka = "security.protocol=sasl_ssl\nsasl.mechanisms=scram-sha-512\nsasl.username=move\n\
                          sasl.password=a=b; \"\\u00e9";
        for file in [java, spaced, librdkafka, &java.replace('\n', "\r\n"), &format!("\u{feff}{java}")] {
            assert_eq!(login(file).unwrap(), ("SCRAM-SHA-512".into(), "move".into(), "a=b; \"é".into()), "{file}");
        }
    }

    #[test]
    fn a_login_that_cannot_work_is_refused_with_its_cause_and_without_its_secret() {
        let plain = "security.protocol=SASL_SSL\nsasl.mechanism=PLAIN\nsasl.username=move\nsasl.password=hush";
        for (from, to, cause) in [
            ("security.protocol", "security.protocl", "no security.protocol"),
            ("SASL_SSL", "SASL-SSL", "write PLAINTEXT"),
            ("PLAIN", "GSSAPI", "logs in by PLAIN"),
            ("sasl.username", "sasl.user", "no username"),
            ("hush", "${env:hush}", "placeholder"),
            ("hush", "\\uhush", "line 4"),
        ] {
            let message = format!("{:#}", login(&plain.replace(from, to)).unwrap_err());
            assert!(message.contains(cause) && !message.contains("hush"), "{message}");
        }
    }
}
