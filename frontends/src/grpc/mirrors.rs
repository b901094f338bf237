//! The `Mirrors` service. A mirror has the nodes connect to any address, so only administrators change one.

use rangelog_access::Need;
use rangelog_mirror::NewMirror;
use rangelog_peer::messages::control::{MirrorSource, SourceSasl, SourceTls};
use rangelog_protocol::{
    access::Permission::Describe,
    api::{self, mirrors_server::Mirrors},
};
use tonic::{Request, Response};

use super::{Answer, Frontend, opened, shutting_down};

#[tonic::async_trait]
impl Mirrors for Frontend {
    async fn start_mirror(&self, request: Request<api::StartMirrorRequest>) -> Answer<api::StartMirrorResponse> {
        let (who, api::StartMirrorRequest { name, addresses, topics, tls, sasl, dry_run }) = opened(request);
        let verb = if dry_run { "rehearse starting" } else { "start" };
        let what = format!("{verb} mirror {name:?} from {addresses:?}, of topics {topics:?}");
        let tls = tls.map(|api::SourceTls { authorities, chain, key, any_host }| SourceTls {
            authorities,
            chain,
            key,
            any_host,
        });
        let sasl = sasl.map(|api::SourceSasl { mechanism, user, password }| SourceSasl { mechanism, user, password });
        let new = NewMirror { name, source: MirrorSource { addresses, tls, sasl }, topics, dry_run };
        Ok(Response::new(who.change(Need::Administrator, what, self.backend.mirrors.start(new)).await?))
    }

    async fn list_mirrors(&self, request: Request<api::ListMirrorsRequest>) -> Answer<api::ListMirrorsResponse> {
        let who = opened(request).0;
        who.check(Need::Cluster(Describe)).await?;
        let names = self.backend.cluster.refresh().await?.mirrors().map(|mirror| mirror.name.to_string()).collect();
        Ok(Response::new(api::ListMirrorsResponse { names }))
    }

    async fn describe_mirror(&self, request: Request<api::MirrorRequest>) -> Answer<api::MirrorStatus> {
        let (who, api::MirrorRequest { name }) = opened(request);
        who.check(Need::Cluster(Describe)).await?;
        Ok(Response::new(self.backend.mirrors.status(&name).await?))
    }

    async fn promote_mirror(&self, request: Request<api::PromoteMirrorRequest>) -> Answer<api::MirrorStatus> {
        let (who, api::PromoteMirrorRequest { name, accept_loss }) = opened(request);
        let what = format!("promote mirror {name:?}, accepting loss: {accept_loss}");
        let promoting = who.change(Need::Administrator, what, self.backend.mirrors.promote(&name, accept_loss));
        self.draining.child_token().run_until_cancelled(promoting).await.unwrap_or_else(|| Err(shutting_down()))?;
        Ok(Response::new(self.backend.mirrors.status(&name).await?))
    }

    async fn stop_mirror(&self, request: Request<api::MirrorRequest>) -> Answer<api::StopMirrorResponse> {
        let (who, api::MirrorRequest { name }) = opened(request);
        who.change(Need::Administrator, format!("stop mirror {name:?}"), self.backend.cluster.stop_mirror(&name))
            .await?;
        Ok(Response::new(api::StopMirrorResponse {}))
    }
}
