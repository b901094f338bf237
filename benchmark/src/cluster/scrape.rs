//! Reads a node's HTTP endpoints.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE_BYTES: u64 = 16 << 20;

/// The body of a 200 answer. HTTP/1.0 has no chunks: the body is all that comes before the connection closes.
pub(super) async fn get(address: &str, path: &str) -> Result<String> {
    let exchange = async {
        let mut stream = TcpStream::connect(address).await?;
        let mut response = String::new();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        stream.take(MAX_RESPONSE_BYTES).read_to_string(&mut response).await.map(|_| response)
    };
    let response = timeout(TIMEOUT, exchange).await.context("no answer")??;
    let (head, body) = response.split_once("\r\n\r\n").context("the answer is not HTTP")?;
    ensure!(head.split(' ').nth(1) == Some("200"), "{:?}", body.trim().chars().take(200).collect::<String>());
    Ok(body.to_owned())
}

/// Prometheus samples, by name and labels.
#[derive(Clone, Debug, Default)]
pub struct Metrics(BTreeMap<(String, String), f64>);

impl Metrics {
    pub(super) fn parse(text: &str) -> Self {
        let samples = text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            Some(((name.to_owned(), labels.to_owned()), value.parse().ok()?))
        });
        Self(samples.collect())
    }

    /// Only one node's samples, for a process that runs several.
    pub fn of_node(mut self, id: u32) -> Self {
        let label = format!("node=\"{id}\"");
        self.0.retain(|(_, labels), _| labels.contains(&label));
        self
    }

    /// What has been counted since `earlier`.
    pub fn since(mut self, earlier: &Self) -> Self {
        self.0.iter_mut().for_each(|(series, value)| *value -= earlier.0.get(series).unwrap_or(&0.0));
        self
    }

    /// The sum of a metric over all its labels. A counter that has never been touched is absent, and so 0.
    pub fn sum(&self, name: &str) -> f64 {
        self.named(name).fold(0.0, |sum, (_, value)| sum + value)
    }

    pub fn mean(&self, histogram: &str) -> Option<f64> {
        let count = self.sum(&format!("{histogram}_count"));
        (count > 0.0).then(|| self.sum(&format!("{histogram}_sum")) / count)
    }

    /// The upper bound of the bucket that holds the quantile.
    pub fn quantile_bound(&self, histogram: &str, quantile: f64) -> Option<f64> {
        let rank = self.sum(&format!("{histogram}_count")) * quantile;
        let buckets = format!("{histogram}_bucket");
        let reaching = self.named(&buckets).filter(|&(_, count)| count > 0.0 && count >= rank);
        let bound = |labels: &str| labels.split_once("le=\"")?.1.split('"').next()?.parse::<f64>().ok();
        reaching.filter_map(|(labels, _)| bound(labels)).reduce(f64::min)
    }

    fn named(&self, wanted: &str) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().filter(move |((name, _), _)| name == wanted).map(|((_, labels), &value)| (&**labels, value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrape([fast, slow, all]: [u32; 3], sum: f64) -> Metrics {
        let text = format!(
            "# TYPE wait histogram\nwait_bucket{{node=\"1\",le=\"0.5\"}} {fast}\nwait_bucket{{node=\"1\",le=\"10\"}} {slow}\n\
             wait_bucket{{node=\"1\",le=\"+Inf\"}} {all}\nwait_sum{{node=\"1\"}} {sum}\nwait_count{{node=\"1\"}} {all}\n\
             wait_count{{node=\"11\"}} {all}000\n"
        );
        Metrics::parse(&text).of_node(1)
    }

    #[test]
    fn a_histogram_is_summarised_over_one_node_and_the_time_between_two_scrapes() {
        let between = scrape([103, 104, 104], 9.0).since(&scrape([100, 100, 100], 1.0));
        assert_eq!(between.mean("wait"), Some(2.0));
        assert_eq!([0.5, 0.99].map(|quantile| between.quantile_bound("wait", quantile)), [Some(0.5), Some(10.0)]);

        let idle = scrape([1, 1, 1], 0.1).since(&scrape([1, 1, 1], 0.1));
        assert_eq!((idle.mean("wait"), idle.quantile_bound("wait", 0.99)), (None, None));
    }
}
