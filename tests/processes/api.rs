//! The gRPC API of real nodes, through nothing but the stubs that its `.proto` generates.

use futures::{StreamExt, TryStreamExt, stream};
use rangelog_protocol::{
    api::{self, admin_client::AdminClient, log_client::LogClient, read_request::From},
    batch::{BatchBuilder, Compression, Record},
};
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::harness::{Cluster, PATIENCE};

fn channel(cluster: &Cluster, node: u32) -> Channel {
    Endpoint::from_shared(format!("http://{}", cluster.via(node).servers)).unwrap().timeout(PATIENCE).connect_lazy()
}

fn keyed(count: u32) -> api::ProduceRequest {
    let record = |n: u32| api::Record { key: Some(n.to_string().into()), ..Default::default() };
    api::ProduceRequest { topic: "t".into(), records: (0..count).map(record).collect(), ..Default::default() }
}

fn read(from: Option<From>) -> api::ReadRequest {
    api::ReadRequest { topic: "t".into(), from, ..Default::default() }
}

/// Makes a call that is safe to repeat until it has an answer, as a client must: a busy machine may cause an election.
async fn answer<T>(mut call: impl AsyncFnMut() -> Result<tonic::Response<T>, Status>) -> Result<T, Status> {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        match call().await {
            Err(status) if matches!(status.code(), Code::Unavailable | Code::Unknown) => {
                assert!(tokio::time::Instant::now() < deadline, "{status}");
            }
            answer => return answer.map(tonic::Response::into_inner),
        }
    }
}

#[tokio::test]
async fn a_request_repeated_through_another_node_is_stored_once() {
    let cluster = Cluster::start(3);
    cluster.cli().run("topic create t --ranges 4").success();
    let [mut first, mut second, mut third] = [1, 2, 3].map(|node| LogClient::new(channel(&cluster, node)));
    let mut request = api::ProduceRequest { sequence: Some(api::Sequence { producer_id: 77, number: 10 }), ..keyed(8) };
    request.records.push(api::Record::default());

    let stored = answer(async || first.produce(request.clone()).await).await.unwrap();
    let repeated = answer(async || second.produce(request.clone()).await).await.unwrap();
    assert_eq!((repeated.duplicate, &repeated.positions), (true, &stored.positions));

    let mut from = None;
    let mut records = Vec::new();
    loop {
        let request = api::ReadRequest { max_records: 2, ..read(from) };
        let page = answer(async || third.read(request.clone()).await).await.unwrap();
        records.extend(page.records);
        from = Some(From::Cursor(page.cursor));
        if page.at_end {
            break;
        }
    }
    assert_eq!(records.len(), 9);
    for (sent, position) in request.records.iter().zip(stored.positions) {
        let found = records.iter().find(|record| (record.range, record.offset) == (position.range, position.offset));
        assert_eq!(found.unwrap().key, sent.key);
    }
}

#[tokio::test]
async fn a_retry_that_is_divided_differently_is_never_acknowledged_for_other_records() {
    let cluster = Cluster::start(1);
    cluster.cli().run("topic create t --ranges 2").success();
    let mut log = LogClient::new(channel(&cluster, 1));
    let in_ranges = |before, after| {
        let mut keys = (0..).map(|number: u32| bytes::Bytes::from(number.to_string()));
        let key = keys
            .find(|key| [2, 3].map(|ranges| rangelog_protocol::routing::range_for_key(key, ranges)) == [before, after]);
        api::Record { key, ..Default::default() }
    };
    let sequence = Some(api::Sequence { producer_id: 77, number: 0 });
    let request = api::ProduceRequest { sequence, records: vec![in_ranges(0, 1), in_ranges(1, 0)], ..keyed(0) };
    answer(async || log.produce(request.clone()).await).await.unwrap();
    cluster.cli().run("topic alter t --ranges 3").success();
    let refusal = answer(async || log.produce(request.clone()).await).await.unwrap_err();
    assert!(refusal.message().contains("other records are stored under that number"), "{refusal}");
}

#[tokio::test]
async fn large_requests_that_cannot_be_stored_are_refused_rather_than_kept_without_limit() {
    let mut cluster = Cluster::start(3);
    cluster.cli().run("topic create t").success();
    let log = LogClient::new(channel(&cluster, 1));
    [2, 3].into_iter().for_each(|node| cluster.process(node).signal(rustix::process::Signal::STOP));
    let records = vec![api::Record { value: Some(vec![0; 4 << 20].into()), ..Default::default() }];
    let produce = async |_| log.clone().produce(api::ProduceRequest { records: records.clone(), ..keyed(0) }).await;
    let outcomes = futures::future::join_all((0..60).map(produce));
    let codes = Vec::from_iter(outcomes.await.into_iter().map(|outcome| outcome.unwrap_err().code()));
    assert!(codes.contains(&Code::ResourceExhausted), "{codes:?}");
}

#[tokio::test]
async fn a_bad_request_names_its_kind_and_creates_no_topic() {
    let cluster = Cluster::start(1);
    let mut log = LogClient::new(channel(&cluster, 1));
    let large = api::Record { value: Some(vec![0; 9 << 20].into()), ..Default::default() };
    for (request, code, kind) in [
        (keyed(0), Code::InvalidArgument, "INVALID_ARGUMENT"),
        (api::ProduceRequest { range: Some(1), ..keyed(1) }, Code::NotFound, "UNKNOWN_TOPIC"),
        (api::ProduceRequest { records: vec![large], ..keyed(0) }, Code::InvalidArgument, "RECORD_TOO_LARGE"),
    ] {
        let status = answer(async || log.produce(request.clone()).await).await.unwrap_err();
        let named = status.metadata().get("rangelog-error-kind").unwrap().to_str().unwrap();
        assert_eq!((status.code(), named), (code, kind));
    }
    let mut admin = AdminClient::new(channel(&cluster, 1));
    assert_eq!(answer(async || admin.list_topics(api::ListTopicsRequest {}).await).await.unwrap().topics, []);
}

#[tokio::test]
async fn a_stream_keeps_its_order_and_outlives_a_bad_request() {
    let cluster = Cluster::start(1);
    let requests = (0..100).map(|request_id| api::ProduceRequest { request_id, ..keyed((request_id != 50).into()) });
    let answers = LogClient::new(channel(&cluster, 1)).produce_stream(stream::iter(requests)).await.unwrap();
    let mut answers: Vec<_> = answers.into_inner().try_collect().await.unwrap();
    answers.sort_by_key(|answer| answer.request_id);
    assert_eq!(answers.remove(50).error.unwrap().kind, "INVALID_ARGUMENT");
    assert_eq!(Vec::from_iter(answers.iter().map(|answer| answer.positions[0].offset)), Vec::from_iter(0..99));
}

#[tokio::test]
async fn a_compressed_batch_wakes_a_plain_reader_and_a_corrupt_one_fails_alone() {
    let cluster = Cluster::start(1);
    cluster.cli().run("topic create t").success();
    let mut writer = LogClient::new(channel(&cluster, 1));
    let mut reader = LogClient::new(channel(&cluster, 1));
    let end = answer(async || reader.read(read(Some(From::Edge(api::Edge::End.into())))).await).await.unwrap();
    let waiting = reader.read(api::ReadRequest { wait_ms: 60_000, ..read(Some(From::Cursor(end.cursor))) });

    let record = Record { value: Some("text ".repeat(100).into()), ..Record::default() };
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(&record);
    let batch = builder.finish_compressed(None, Compression::Gzip).bytes().clone();
    let batches = [(1, batch.slice(..batch.len() - 1)), (2, batch)];
    let batches =
        batches.map(|(request_id, batch)| api::RangeBatch { request_id, range: 0, batch, keyless_hash: 0 }).into();
    let producing = async {
        let responses =
            writer.produce_batches(stream::iter([api::ProduceBatchesRequest { topic: "t".into(), batches }]));
        responses.await.unwrap().into_inner().try_collect::<Vec<_>>().await.unwrap()
    };

    let (page, responses) = tokio::join!(waiting, producing);
    assert_eq!(page.unwrap().into_inner().records[0].value, record.value);
    assert_eq!(responses[0].routes.as_ref().map(|routes| (routes.node, &routes.primaries[..])), Some((1, &[1][..])));
    let results = responses.into_iter().flat_map(|response| response.results);
    let kinds = Vec::from_iter(results.map(|result| (result.request_id, result.error.map(|error| error.kind))));
    assert_eq!(kinds, [(1, Some("CORRUPT_BATCH".into())), (2, None)]);
}

/// The services that one version of reflection lists.
macro_rules! reflected {
    ($version:ident, $channel:expr) => {{
        use tonic_reflection::pb::$version::{
            ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
            server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
        };
        let message_request = Some(MessageRequest::ListServices(String::new()));
        let requests = stream::iter([ServerReflectionRequest { message_request, ..Default::default() }]);
        let answers = ServerReflectionClient::new($channel).server_reflection_info(requests).await.unwrap();
        match answers.into_inner().next().await.unwrap().unwrap().message_response {
            Some(MessageResponse::ListServicesResponse(list)) => {
                Vec::from_iter(list.service.into_iter().map(|it| it.name))
            }
            other => panic!("{other:?}"),
        }
    }};
}

#[tokio::test]
async fn a_node_describes_its_api_and_is_healthy_only_when_ready() {
    let mut cluster = Cluster::plan(2);
    cluster.spawn(1);
    let mut health = HealthClient::new(channel(&cluster, 1));
    let mut changes = answer(async || health.watch(HealthCheckRequest::default()).await).await.unwrap();
    assert_eq!(changes.next().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    cluster.start_nodes([2]);
    assert_eq!(changes.next().await.unwrap().unwrap().status(), ServingStatus::Serving);

    for services in [reflected!(v1, channel(&cluster, 1)), reflected!(v1alpha, channel(&cluster, 1))] {
        let wanted = ["rangelog.v1.Log", "rangelog.v1.Admin", "grpc.health.v1.Health"];
        assert!(wanted.iter().all(|name| services.iter().any(|service| service == name)), "{services:?}");
    }
}
