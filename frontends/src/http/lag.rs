//! `rangelog_group_lag`. It is written out afresh for each scrape, because the recorder can never forget a series, and
//! a group that is deleted, or has moved to another owner, must leave none behind.

use std::fmt::Write;

use rangelog_delivery::Lag;
use rangelog_protocol::NodeLabel;

pub(super) fn render(node: NodeLabel, lags: &[Lag]) -> String {
    let mut text = "# TYPE rangelog_group_lag gauge\n".to_owned();
    for Lag { group, topic, records } in lags {
        let group = group.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        _ = writeln!(text, r#"rangelog_group_lag{{node="{node}",group="{group}",topic="{topic}"}} {records}"#);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_name_stays_inside_its_label() {
        let lag = Lag { group: "a\\\"} 1\nb".to_owned(), topic: "orders".to_owned(), records: 3 };
        let line = r#"rangelog_group_lag{node="2",group="a\\\"} 1\nb",topic="orders"} 3"#;
        assert_eq!(Vec::from_iter(render(NodeLabel(2), &[lag]).lines().skip(1)), [line]);
    }
}
