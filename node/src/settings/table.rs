//! Every node setting, once. Flags, variables, the file, `--help` and the table in `docs/settings.md` follow from it.

use rangelog_protocol::Result;

use super::{
    Settings,
    listeners::Named,
    values::{
        Address, AnyOf, Count, Exact, Founders, Kind, LogFormats, Optional, OwnLabel, Parsed, PathOf, Rack, Size,
        Switch, Time,
    },
};

const SECOND: u64 = 1000;
const HOUR: u64 = 3600 * SECOND;
const DAY: u64 = 24 * HOUR;
const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const FILE: Optional<PathOf> = Optional(PathOf("file"), "");
const NAME_RULES: Parsed = Parsed("a list of DEFAULT, CN and RULE:PATTERN/REPLACEMENT/[LU]");
const FILE_OR_URL: Optional<Parsed> = Optional(Parsed("a file's path, or a URL"), "");

pub(super) struct Setting {
    pub key: &'static str,
    /// Its own flag, if it has one, and what `--help` calls the flag's value. A switch has no such word.
    pub flag: Option<(&'static str, &'static str)>,
    pub meaning: &'static str,
    /// The value that it has, as text.
    pub get: fn(&Settings) -> String,
    /// The values that it takes, for a person.
    pub accepts: fn() -> String,
    pub set: fn(&mut Settings, &str) -> Result<()>,
}

impl Setting {
    /// Whether its flag may be repeated, and the file may give it as an array or a table.
    pub(super) fn is_list(&self) -> bool {
        self.key.starts_with("kafka_") || ["oauth_audience", "http_origins"].contains(&self.key)
    }

    pub(super) fn variable(&self) -> String {
        format!("RANGELOG_{}", self.key.replace('.', "_").to_ascii_uppercase())
    }
}

macro_rules! table {
    (@flag) => { None };
    (@flag $flag:literal $value:literal) => { Some(($flag, $value)) };
    ($(#[doc = $meaning:literal] $key:literal $(($flag:literal $value:literal))? => $($field:ident).+: $kind:expr;)*) => {
        pub(super) static TABLE: &[Setting] = &[$(Setting {
            key: $key,
            flag: table!(@flag $($flag $value)?),
            meaning: $meaning.trim_ascii(),
            get: |settings| $kind.format(&settings.$($field).+),
            accepts: || accepts(&$kind, |settings| &settings.$($field).+),
            set: |settings, text| $kind.parse(text.trim()).map(|value| settings.$($field).+ = value),
        }),*];
    };
}

/// The field only tells the compiler which `T` is meant.
fn accepts<T>(kind: &impl Kind<T>, _field: fn(&Settings) -> &T) -> String {
    kind.accepts()
}

table! {
    /// Where the node keeps its data. It is created if need be.
    "data_dir" ("data-dir" "DIR") => data_dir: PathOf("directory");
    /// The number that people know the node by. A data directory keeps it for life.
    "node_id" ("node-id" "N") => node_id: OwnLabel;
    /// The node's failure domain. A segment's replicas are spread over racks.
    "rack" ("rack" "NAME") => rack: Optional(Rack, "");
    /// Where the gRPC API listens.
    "listen" ("listen" "HOST:PORT") => listen: Address::Listening;
    /// Where the node listens for other nodes.
    "peer_listen" ("peer-listen" "HOST:PORT") => peer_listen: Address::Listening;
    /// Where the console, health checks and metrics are served.
    "http_listen" ("http-listen" "HOST:PORT") => http_listen: Optional(Address::Listening, "off");
    /// The sites whose pages may produce and consume over HTTP, each like https://app.example.
    "http_origins" ("http-origins" "ORIGIN,...") => http_origins: AnyOf;
    /// The address that clients are told for the node, if it is not the listening one.
    "advertise" ("advertise" "HOST:PORT") => advertise: Optional(Address::Reachable, "");
    /// The address by which other nodes reach the node, if it is not the listening one.
    "peer_advertise" ("peer-advertise" "HOST:PORT") => peer_advertise: Optional(Address::Reachable, "");
    /// Where Kafka's protocol is served. The flag may be repeated, for listeners with different names.
    "kafka_listen" ("kafka-listen" "[NAME=]HOST:PORT") => kafka_listen: Named(Address::Listening, "off");
    /// The address by which Kafka's clients reach the listener of that name, if it is not the listening one.
    "kafka_advertise" ("kafka-advertise" "[NAME=]HOST:PORT") => kafka_advertise: Named(Address::Reachable, "");
    /// The founders' peer addresses. A node that is not among them joins their cluster.
    "peers" ("peers" "ID=HOST:PORT,...") => peers: Founders;
    /// Whether clients must log in, and may do only what they have been granted.
    "auth" ("auth" "") => security.auth: Switch;
    /// Holds the password of the user admin, who is added if the cluster has no administrator.
    "admin_password_file" ("admin-password-file" "FILE") => security.admin_password_file: FILE;
    /// The certificate, in PEM, with which the gRPC, Kafka and HTTP listeners speak TLS.
    "tls_cert" ("tls-cert" "FILE") => security.tls_cert: FILE;
    /// That certificate's private key, in PEM.
    "tls_key" ("tls-key" "FILE") => security.tls_key: FILE;
    /// The authority that signs the certificates with which clients log in. It cannot be that of the nodes.
    "tls_client_ca" ("tls-client-ca" "FILE") => security.tls_client_ca: FILE;
    /// How a certificate's subject becomes a user's name, as in Kafka's ssl.principal.mapping.rules.
    "tls_client_names" ("tls-client-names" "RULES") => security.logins.certificate_names: NAME_RULES;
    /// The authority that signs the nodes' certificates and no others. With it, nodes use mutual TLS.
    "tls_peer_ca" ("tls-peer-ca" "FILE") => security.tls_peer_ca: FILE;
    /// The certificate that is shown to other nodes, if it is not the one for clients.
    "tls_peer_cert" ("tls-peer-cert" "FILE") => security.tls_peer_cert: FILE;
    /// That certificate's private key.
    "tls_peer_key" ("tls-peer-key" "FILE") => security.tls_peer_key: FILE;
    /// Whether nodes without TLS are still talked to, in the clear. It is for turning TLS on in a running cluster.
    "tls_peer_optional" ("tls-peer-optional" "") => security.tls_peer_optional: Switch;
    /// The keys (a JWKS) of the provider whose access tokens are logins.
    "oauth_jwks" ("oauth-jwks" "FILE|URL") => security.logins.tokens.keys: FILE_OR_URL;
    /// The authority of that URL's certificate, if it is not one of the system's.
    "oauth_ca" ("oauth-ca" "FILE") => security.logins.tokens.authority: FILE;
    /// What a token's iss claim must be.
    "oauth_issuer" ("oauth-issuer" "ISSUER") => security.logins.tokens.issuer: Exact;
    /// A token's aud claim must have one of these.
    "oauth_audience" ("oauth-audience" "NAME,...") => security.logins.tokens.audiences: AnyOf;
    /// The claim that has the user's name.
    "oauth_name_claim" ("oauth-name-claim" "CLAIM") => security.logins.tokens.name_claim: Exact;
    /// Whether a user who has a password, and is no administrator, may log in by a certificate or a token as well.
    "mixed_logins" ("mixed-logins" "") => security.logins.mixed: Switch;
    /// Whether the node may listen beyond loopback without logins or TLS.
    "insecure" ("insecure" "") => security.insecure: Switch;

    /// How long an append waits for others to share its round. At 0, only until the last round is written.
    "accumulate.interval" => broker.accumulate.interval: Time(0, SECOND);
    /// A round leaves at once when it holds this much.
    "accumulate.max_bytes" => broker.accumulate.max_bytes: Size(KIB, 32 * MIB);
    /// A round leaves at once when it holds this many records.
    "accumulate.max_records" => broker.accumulate.max_records: Count(1, 10_000_000);
    /// How often an idle cleaner looks for ranges to compact and segments to merge.
    "cleaner.interval" => broker.cleaner.interval: Time(10, HOUR);
    /// The memory for the keys of one pass of compaction, at 32 bytes each. More keys take more passes.
    "cleaner.memory_bytes" => broker.cleaner.memory_bytes: Size(KIB, 64 * GIB);
    /// How long a small segment is left alone before it is merged with its neighbours.
    "cleaner.merge_delay" => broker.cleaner.merge_delay: Time(0, 30 * DAY);
    /// The most gRPC connections, and the most Kafka connections. Further ones are refused.
    "connections.max" => max_connections: Count(1, 1_000_000);
    /// The longest that a Kafka client's login by SASL lasts, unless it re-authenticates.
    "connections.max_reauth" => security.logins.max_session: Optional(Time(SECOND, 365 * DAY), "off");
    /// Below this much free disk, produces are refused.
    "disk.min_free" => store.min_free_bytes: Size(0, 1 << 50);
    /// The most segment files that are open at once. Each may take two descriptors.
    "disk.open_files" => store.open_files: Count(4, 1_000_000);
    /// What readers may always fetch from the disk, on top of four times what is written. They get more while writes stay quick.
    "disk.read_bytes_per_second" => store.read_bytes_per_second: Size(MIB, 1024 * GIB);
    /// How long an empty group of Kafka clients waits after each newcomer for another, before it assigns.
    "group.initial_rebalance_delay" => kafka_groups.initial_rebalance_delay: Time(0, 600 * SECOND);
    /// The longest session timeout that a Kafka client may ask for.
    "group.max_session_timeout" => kafka_groups.max_session_timeout: Time(60 * SECOND, 7 * DAY);
    /// The shortest session timeout that a Kafka client may ask for.
    "group.min_session_timeout" => kafka_groups.min_session_timeout: Time(1, 60 * SECOND);
    /// A range's appends of this size in one round go straight to its segment file, and so are written only once.
    "journal.bypass_bytes" => store.bypass_bytes: Size(4 * KIB, GIB);
    /// The journal's size, which bounds the work of a restart. The largest batch must fit in half of it.
    "journal.bytes" => store.journal_bytes: Size(80 * MIB, 16 * GIB);
    /// The silence after which a node counts as dead, and its primaries are replaced.
    "liveness.timeout" => cluster.liveness_timeout: Time(100, 600 * SECOND);
    /// How the log on standard error is written.
    "log.format" => log_format: LogFormats;
    /// The memory for segments' indexes. One that does not fit is loaded when a read needs it.
    "memory.index_bytes" => store.index_bytes: Size(64 * KIB, 64 * GIB);
    /// The memory for journalled records that have not reached their segment files.
    "memory.journal_bytes" => store.memory_bytes: Size(MIB, 16 * GIB);
    /// How often the keys for tokens are fetched from their URL.
    "oauth.refresh_interval" => security.logins.tokens.refresh_interval: Time(SECOND, DAY);
    /// How long the members must have been steady before primaries and disks are evened out.
    "rebalance.delay" => cluster.rebalance_delay: Time(0, DAY);
    /// Whether the node, while it leads, has sealed segments moved to even out the disks and the racks.
    "rebalance.segments" => cluster.rebalances_segments: Switch;
    /// The most ranges that one reconcile pass probes.
    "reconcile.batch" => broker.reconcile.batch: Count(1, 100_000);
    /// The time between reconcile passes.
    "reconcile.interval" => broker.reconcile.interval: Time(1, HOUR);
    /// How long a reconcile pass waits for one primary.
    "reconcile.probe_timeout" => broker.reconcile.probe_timeout: Time(1, 60 * SECOND);
    /// How fast the node fetches the copies that it lacks.
    "repair.bytes_per_second" => broker.replica_manager.repair_bytes_per_second: Size(64 * KIB, 64 * GIB);
    /// How long a node may be dead before its segments are copied elsewhere.
    "repair.grace" => cluster.repair_grace: Time(0, 30 * DAY);
    /// How often a part of the ranges is checked for expired segments.
    "retention.interval" => cluster.retention_interval: Time(10, HOUR);
    /// How much stored data the scrubber verifies at each tick.
    "scrub.bytes" => broker.replica_manager.scrub_bytes: Size(4 * KIB, GIB);
    /// The time between the scrubber's ticks.
    "scrub.interval" => broker.replica_manager.scrub_interval: Time(1, DAY);
    /// The memory for what readers have fetched from the object store, and for what is fetched ahead of them.
    "tier.cache_bytes" => broker.tier_cache_bytes: Size(MIB, 64 * GIB);
    /// How long an object stays after its last use. With less, a request that is very late can leave one behind.
    "tier.delete_delay" => cluster.object_delete_delay: Time(SECOND, 30 * DAY);
    /// The server of an object store that speaks S3's protocol, if it is not Amazon's.
    "tier.endpoint" => tier_endpoint: Optional(Parsed("https://HOST[:PORT] or http://HOST[:PORT]"), "");
    /// The object store for tiered topics, which all nodes must share. Without it, that is `tier` in the data directory.
    "tier.url" => tier_url: Optional(Parsed("s3://BUCKET/PREFIX or file:///DIR"), "");
    /// Whether a produce to an unknown topic creates it, as does a Kafka metadata request that allows it.
    "topics.auto_create" => broker.auto_create_topics: Switch;
    /// How many ranges a topic that is created through this node has, unless its creator says.
    "topics.default_ranges" => broker.default_ranges: Count(1, 1000);
    /// The fewest replicas that Kafka's CreateTopics or a reassignment through this node leaves, given as many nodes.
    "topics.min_replicas" => broker.min_replicas: Count(1, 3);
}
