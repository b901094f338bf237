//! Headless Chromium, driven over WebDriver. It can reach nothing but loopback.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    path::Path,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{PATIENCE, Port, Process, clean_command, eventually, pytest::is_installed};

pub struct Browser {
    session: String,
    port: Port,
    _driver: Process,
    _home: TempDir,
}

impl Browser {
    /// `None`, with a warning that the test is skipped, if there is no Chromium. In CI that is a failure.
    pub fn if_installed() -> Option<Self> {
        if !is_installed("chromedriver", &["--version"], "apt-get install chromium chromium-driver") {
            return None;
        }
        let port = Port::reserve();
        let home = TempDir::new().unwrap();
        let mut command = clean_command("chromedriver");
        command.arg(format!("--port={}", port.number())).env("HOME", home.path()).env("TMPDIR", home.path());
        let mut driver = Process::spawn(&mut command);
        driver.wait_for_line("started successfully");

        let args = [
            "--headless",
            // Its sandbox cannot start as root, which CI often is.
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--disable-gpu",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--window-size=1280,1000",
        ];
        let wanted = json!({ "goog:chromeOptions": { "args": args }, "goog:loggingPrefs": { "browser": "ALL" } });
        let created = call(&port, "POST", "/session", &json!({ "capabilities": { "alwaysMatch": wanted } })).unwrap();
        let session = format!("/session/{}", created["sessionId"].as_str().unwrap());
        Some(Self { session, port, _driver: driver, _home: home })
    }

    fn post(&self, path: &str, body: Value) -> Result<Value, String> {
        call(&self.port, "POST", &format!("{}/{path}", self.session), &body)
    }

    pub fn open(&self, url: &str) {
        self.post("url", json!({ "url": url })).unwrap();
    }

    /// What a JavaScript expression comes to.
    pub fn evaluate(&self, expression: &str) -> Result<Value, String> {
        self.post("execute/sync", json!({ "script": format!("return {expression}"), "args": [] }))
    }

    /// Waits until the page shows all these words, and gives its text. A table's cells are parted by tabs.
    #[track_caller]
    pub fn wait_for(&self, words: &[&str]) -> String {
        eventually(&format!("the page shows {words:?}"), || {
            let text = self.evaluate("document.body.innerText")?.as_str().unwrap().to_owned();
            if words.iter().all(|word| text.contains(word)) { Ok(text) } else { Err(text) }
        })
    }

    /// Waits until a JavaScript expression is true.
    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        eventually(condition, || match self.evaluate(condition)? {
            Value::Bool(true) => Ok(()),
            _ => Err(self.evaluate("document.body.innerText")?.to_string()),
        });
    }

    /// Clicks what an XPath finds, and does something while the button is down.
    pub fn click_slowly(&self, path: &str, meanwhile: impl FnOnce()) {
        let act = |steps: Value| {
            self.post("actions", json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": steps }] }))
                .unwrap()
        };
        let target = self.post("element", json!({ "using": "xpath", "value": path })).unwrap();
        let approach = json!({ "type": "pointerMove", "origin": target, "x": 0, "y": 0 });
        act(json!([approach, { "type": "pointerDown", "button": 0 }]));
        meanwhile();
        act(json!([{ "type": "pointerUp", "button": 0 }]));
    }

    /// Clicks the middle of what an XPath finds. The page may be redrawn in between, so it tries until it lands.
    #[track_caller]
    pub fn click(&self, path: &str) {
        eventually(&format!("{path} is clicked"), || self.post(&format!("{}/click", self.find(path)?), json!({})));
    }

    /// Types into a field, and presses Enter.
    pub fn submit(&self, field: &str, text: &str) {
        let field = eventually("the field exists", || self.find(&format!("//input[@name='{field}']")));
        self.post(&format!("{field}/value"), json!({ "text": format!("{text}\u{e007}") })).unwrap();
    }

    /// Replaces what the fields of the open dialog hold, and clicks its button of this name.
    #[track_caller]
    pub fn answer(&self, fields: &[(&str, &str)], button: &str) {
        for (name, text) in fields {
            let field = eventually("the field exists", || self.find(&format!("//dialog//*[@name='{name}']")));
            eventually("the field is cleared", || self.post(&format!("{field}/clear"), json!({})));
            self.post(&format!("{field}/value"), json!({ "text": text })).unwrap();
        }
        self.click(&format!("//dialog//button[.='{button}' and not(@disabled)]"));
    }

    fn find(&self, path: &str) -> Result<String, String> {
        let found = self.post("element", json!({ "using": "xpath", "value": path }))?;
        Ok(format!("element/{}", found.as_object().unwrap().values().next().unwrap().as_str().unwrap()))
    }

    /// `light` or `dark`.
    pub fn prefer(&self, scheme: &str) {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.post("goog/cdp/execute", json!({ "cmd": "Emulation.setEmulatedMedia", "params": features })).unwrap();
    }

    /// What the console has shown since the last call: exceptions, failed loads and breaches of the page's policy.
    pub fn console(&self) -> Value {
        self.post("se/log", json!({ "type": "browser" })).unwrap()
    }

    /// Keeps a picture in `target/tmp`, for a person to look at.
    pub fn photograph(&self, name: &str) {
        let picture = call(&self.port, "GET", &format!("{}/screenshot", self.session), &json!({})).unwrap();
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("console-{name}.png"));
        std::fs::write(path, BASE64_STANDARD.decode(picture.as_str().unwrap()).unwrap()).unwrap();
    }
}

impl Drop for Browser {
    /// Killing the driver alone would leave Chromium running.
    fn drop(&mut self) {
        _ = call(&self.port, "DELETE", &self.session, &json!({}));
    }
}

fn call(port: &Port, method: &str, path: &str, body: &Value) -> Result<Value, String> {
    let exchange = || -> std::io::Result<Value> {
        let mut stream = TcpStream::connect(port.to_string())?;
        let body = body.to_string();
        stream.set_read_timeout(Some(PATIENCE))?;
        let head = format!("{method} {path} HTTP/1.1\r\nHost: {port}\r\nContent-Length: {}\r\n\r\n", body.len());
        stream.write_all((head + &body).as_bytes())?;
        let mut answer = BufReader::new(stream);
        let mut length = 0;
        for line in answer.by_ref().lines() {
            match line?.to_lowercase().as_str() {
                "" => break,
                line => length = line.strip_prefix("content-length:").map_or(length, |it| it.trim().parse().unwrap()),
            }
        }
        Ok(serde_json::from_reader(answer.take(length))?)
    };
    let value = exchange().map_err(|error| error.to_string())?["value"].take();
    if value.get("error").is_some() { Err(value["message"].to_string()) } else { Ok(value) }
}
