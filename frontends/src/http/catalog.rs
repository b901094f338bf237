//! Every metric, once, with the help that a scrape gives for it. Tests hold the code and the manual to this list.
//!
//! A name's ending says what it is: `_total` a counter, `_seconds` a histogram, and anything else a gauge.

pub(super) const METRICS: &[(&str, &str)] = &[
    ("rangelog_ready", "1 while the node can serve, else 0."),
    ("rangelog_under_replicated_segments", "Segments that lack a sound copy, plus Raft voters that are missing."),
    ("rangelog_dead_nodes", "Members that the leader does not hear from."),
    ("rangelog_wrong_clock", "1 while the cluster holds the node's wall clock to be wrong, else 0."),
    ("rangelog_disk_full", "1 while the node has less than disk.min_free, else 0."),
    ("rangelog_disk_free_bytes", "What is free of the node's disk."),
    ("rangelog_disk_size_bytes", "The size of that disk."),
    ("rangelog_disk_reserve_bytes", "The node's disk.min_free."),
    ("rangelog_disk_used_bytes", "The size of all the node's copies."),
    ("rangelog_topic_bytes", "The size of the node's copies of a topic."),
    ("rangelog_primaries", "Ranges that the node writes."),
    ("rangelog_failovers_total", "Segments that the node, as leader, sealed because their primaries could not."),
    ("rangelog_produced_records_total", "Records acknowledged to the node's own clients."),
    ("rangelog_produced_bytes_total", "The size of those records, as stored."),
    ("rangelog_produce_failures_total", "Batches that the node admitted and could not acknowledge."),
    ("rangelog_produce_seconds", "From a batch's admission to its acknowledgement."),
    ("rangelog_fetches_total", "Reads of stored records for the node's readers and subscribers."),
    ("rangelog_fetched_bytes_total", "The bytes that those reads returned."),
    ("rangelog_reader_memory_bytes", "What the node holds for its readers, of its budget."),
    ("rangelog_stalled_readers_total", "gRPC connections closed because their unread answers kept others waiting."),
    ("rangelog_group_lag", "Records that a group has yet to commit in a topic."),
    ("rangelog_group_lag_seconds", "The age of the oldest of those records."),
    ("rangelog_mirror_lag", "Offsets that a mirror's source has and it lacks."),
    ("rangelog_mirror_problems", "A mirror's failed topics, and what has lately been in the node's way."),
    ("rangelog_mirror_copied_bytes_total", "Bytes that the node has stored for mirrors."),
    ("rangelog_queue_dead_letters_total", "Records that a queue moved to a dead-letter topic."),
    ("rangelog_queue_skipped_records_total", "Records that were deleted before their queue had finished with them."),
    ("rangelog_queue_returned_records_total", "Records that went back to a queue because their taker had gone."),
    ("rangelog_share_dropped_records_total", "Records that a share group gave up on, with no dead letter."),
    ("rangelog_transactions_committed_total", "Transactions that the node, as their coordinator, has committed."),
    ("rangelog_transactions_aborted_total", "Transactions that it has aborted, for any reason."),
    ("rangelog_transaction_timeouts_total", "Transactions that it has aborted because they timed out."),
    (
        "rangelog_open_transaction_age_seconds",
        "The age of the oldest open transaction in a range that the node writes.",
    ),
    ("rangelog_kafka_fetch_sessions", "Fetch sessions that the node holds for Kafka's consumers."),
    ("rangelog_kafka_incremental_fetches_total", "Kafka fetches that named only what had changed in their session."),
    ("rangelog_kafka_fetch_session_evictions_total", "Fetch sessions that were closed or refused for lack of room."),
    ("rangelog_kafka_dropped_connections_total", "Kafka connections closed for what the client sent."),
    ("rangelog_refused_connections_total", "Connections that were past a limit on their number."),
    ("rangelog_access_refusals_total", "Failed logins, and requests that lacked a login or a permission."),
    ("rangelog_throttled_seconds_total", "The time for which users have been over their quotas, added up."),
    ("rangelog_user_throttled_seconds", "The time for which one user has been over one quota."),
    ("rangelog_access_key_read_failures_total", "Failed reads of the keys for tokens."),
    ("rangelog_stored_records_total", "Records synced to the node's disk, as primary or follower."),
    ("rangelog_disk_syncs_total", "Syncs of files and directories."),
    ("rangelog_repair_bytes_total", "Bytes fetched or verified to complete the node's copies."),
    ("rangelog_incoming_bytes", "The size of the sealed segments that the node has yet to fetch."),
    ("rangelog_tier_waiting_segments", "Sealed segments that the node has yet to upload."),
    ("rangelog_tier_uploaded_bytes_total", "The size of the objects that it has uploaded and verified."),
    ("rangelog_tier_downloaded_bytes_total", "Bytes that it has fetched from the object store for readers."),
    ("rangelog_tier_failures_total", "Its uploads, cold reads and other uses of the object store that have failed."),
    ("rangelog_tier_objects_to_delete", "Objects that the cluster has yet to delete."),
    ("rangelog_cleaner_read_bytes_total", "Bytes that the node has read to compact ranges and merge segments."),
    ("rangelog_cleaner_written_bytes_total", "The size of the segments that it has written to replace others."),
    ("rangelog_cleaner_keys", "Distinct keys in the node's latest pass of compaction."),
    ("rangelog_cleaner_memory_bytes", "The memory that those keys took."),
    ("rangelog_uncleanable_ranges", "Ranges of compacted topics that cannot be cleaned."),
    ("rangelog_replaced_segments_total", "Segments that the node has replaced."),
    ("rangelog_scrub_bytes_total", "Bytes verified by the scrubber."),
    ("rangelog_scrub_repairs_total", "Damaged copies on the node that were mended."),
    ("rangelog_reconcile_pass_seconds", "One tick's probing."),
    ("rangelog_reconcile_cycle_seconds", "A walk over all ranges, with the waits between ticks."),
    ("rangelog_reconcile_cycle_probing_seconds", "The part of a cycle spent probing."),
    ("rangelog_reconcile_probed_ranges_total", "Ranges probed by passes."),
    ("rangelog_reconcile_probe_calls_total", "Calls to primaries that passes made."),
    ("rangelog_reconcile_probe_failures_total", "Those calls that failed or timed out."),
    ("rangelog_demand_probe_calls_total", "Calls that asked a primary where its ranges end, for a reader or a group."),
    ("rangelog_broker_mailbox_delay_seconds", "How long a message waits for the broker's actor."),
    ("rangelog_notifications_dropped_total", "Notices of commits that a peer kept rejecting."),
];

pub(super) fn help(name: &str) -> &'static str {
    METRICS.iter().find(|(known, _)| *known == name).map_or("", |(_, help)| help)
}

/// Gives the recorder the help, and starts each counter at 0: a rate cannot show the rise with which a series begins.
pub(super) fn announce(runtime: &rangelog_runtime::Runtime) {
    for &(name, help) in METRICS {
        if name.ends_with("_total") {
            metrics::describe_counter!(name, help);
            runtime.counter(name).increment(0);
        } else if name.ends_with("_seconds") {
            metrics::describe_histogram!(name, help);
        } else {
            metrics::describe_gauge!(name, help);
        }
    }
}
