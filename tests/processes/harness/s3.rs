//! A real S3 server, SeaweedFS, behind a proxy that delays, drops and fails requests.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use tempfile::TempDir;

use super::{Port, Process, eventually, skip};

pub const BUCKET: &str = "logs";
pub const KEY: &str = "rangelog-tests";
pub const SECRET: &str = "a-secret-that-no-log-may-have";
const FAILURE: &[u8] = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

pub struct S3 {
    /// The proxy's address.
    pub endpoint: String,
    pub weather: Arc<Weather>,
    server: String,
    _process: Process,
    _ports: [Port; 8],
    _directory: TempDir,
}

/// What the proxy does to requests.
#[derive(Default)]
pub struct Weather {
    /// Some requests are held back, some are refused, and some lose their connection on the way or their answer.
    pub is_rough: AtomicBool,
    /// Every connection is closed.
    pub is_down: AtomicBool,
    pub requests: AtomicU32,
    /// Parts of uploads that have begun to arrive.
    pub parts: AtomicU32,
}

impl S3 {
    /// A server with an empty bucket. `None`, after a loud notice, if SeaweedFS is not installed.
    pub fn start() -> Option<Self> {
        if Command::new("weed").arg("version").output().is_err() {
            skip("`weed` is missing; install SeaweedFS, which conda-forge has as `seaweedfs`");
            return None;
        }
        let directory = TempDir::new().unwrap();
        let credentials = [serde_json::json!({ "accessKey": KEY, "secretKey": SECRET })];
        let identity = serde_json::json!({ "name": KEY, "credentials": credentials, "actions": ["Admin"] });
        std::fs::write(directory.path().join("s3.json"), serde_json::json!({ "identities": [identity] }).to_string())
            .unwrap();
        let ports: [Port; 8] = std::array::from_fn(|_| Port::reserve());
        let names = ["s3", "master", "volume", "filer"]
            .into_iter()
            .flat_map(|it| [format!("{it}.port"), format!("{it}.port.grpc")]);
        let mut weed = Command::new("weed");
        weed.current_dir(directory.path()).args([
            "server",
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-filer",
            "-s3",
        ]);
        weed.args(["-s3.config=s3.json", "-s3.port.iceberg=0", "-filer.localSocket=filer", "-s3.localSocket=s3"]);
        weed.args([
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=100",
            "-volume.minFreeSpace=0",
        ]);
        weed.args(names.zip(&ports).map(|(name, port)| format!("-{name}={}", port.number())));

        let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
        let s3 = Self {
            endpoint: format!("http://{}", proxy.local_addr().unwrap()),
            weather: Arc::default(),
            server: ports[0].to_string(),
            _process: Process::spawn(&mut weed),
            _ports: ports,
            _directory: directory,
        };
        eventually("the bucket is made", || s3.call("PUT", ""));
        let server = s3.server.clone();
        let weather = s3.weather.clone();
        thread::spawn(move || {
            for client in proxy.incoming().flatten() {
                let server = server.clone();
                let weather = weather.clone();
                thread::spawn(move || relay(&client, &server, &weather).map_err(|_| client.shutdown(Shutdown::Both)));
            }
        });
        Some(s3)
    }

    /// The names of the objects, and those of the unfinished uploads that have parts.
    pub fn contents(&self) -> Vec<String> {
        let uploads = self.call("GET", "?uploads=").unwrap();
        let has_parts = |(key, id): &(String, String)| {
            self.call("GET", &format!("/{key}?uploadId={id}")).is_ok_and(|it| it.contains("<Part>"))
        };
        let unfinished = elements(&uploads, "Key").into_iter().zip(elements(&uploads, "UploadId")).filter(has_parts);
        let objects = elements(&self.call("GET", "?list-type=2").unwrap(), "Key");
        objects.into_iter().chain(unfinished.map(|(key, _)| format!("parts of {key}"))).collect()
    }

    fn call(&self, method: &str, rest: &str) -> Result<String, String> {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--fail", "--noproxy", "*", "--request", method]);
        curl.args(["--aws-sigv4", "aws:amz:us-east-1:s3", "--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]);
        Process::run(
            curl.args(["--user", &format!("{KEY}:{SECRET}"), &format!("http://{}/{BUCKET}{rest}", self.server)]),
            "",
        )
        .ok()
    }
}

fn elements(xml: &str, name: &str) -> Vec<String> {
    xml.split(&format!("<{name}>")).skip(1).filter_map(|rest| Some(rest.split_once('<')?.0.to_owned())).collect()
}

/// Passes one connection on. A client waits for each answer, so a request begins at the start of what one read returns.
fn relay(mut client: &TcpStream, server: &str, weather: &Weather) -> io::Result<()> {
    let mut server = TcpStream::connect(server)?;
    let mut answers = server.try_clone()?;
    let mut asker = client.try_clone()?;
    thread::spawn(move || io::copy(&mut answers, &mut asker).and_then(|_| asker.shutdown(Shutdown::Both)));
    let mut buffer = vec![0; 64 << 10];
    loop {
        let len = client.read(&mut buffer)?;
        let bytes = &buffer[..len];
        let first_line = String::from_utf8_lossy(bytes.split(|&byte| byte == b'\r').next().unwrap_or_default());
        let begins_request = first_line.ends_with(" HTTP/1.1");
        weather.parts.fetch_add(u32::from(begins_request && first_line.contains("partNumber=")), Relaxed);
        let number = weather.requests.fetch_add(begins_request.into(), Relaxed);
        let goes_on = match (begins_request && weather.is_rough.load(Relaxed)).then_some(number % 16) {
            _ if len == 0 || weather.is_down.load(Relaxed) => false,
            Some(3) => client.write_all(FAILURE).map(|()| false)?,
            Some(7) => false,
            Some(11) => {
                client.shutdown(Shutdown::Both)?;
                server.write_all(bytes).map(|()| true)?
            }
            Some(5 | 13) => {
                thread::sleep(Duration::from_millis(100));
                server.write_all(bytes).map(|()| true)?
            }
            _ => server.write_all(bytes).map(|()| true)?,
        };
        if !goes_on {
            return server.shutdown(Shutdown::Write).and(client.shutdown(Shutdown::Both));
        }
    }
}
