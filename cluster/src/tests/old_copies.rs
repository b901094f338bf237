//! A node is put back from an older copy of its directory. The stories with records are in `tests/simulation`.

use rangelog_peer::messages::control::SurveyRequest;
use rangelog_protocol::FormatLevel;

use super::world::{World, pass};

async fn assert_exposed(world: &mut World, label: u32) {
    pass(3).await;
    assert!(world.failure(label).is_some_and(|why| why.contains("an old copy")), "{:?}", world.failure(label));
    world.kill(label).await;
}

#[tokio::test(start_paused = true)]
async fn an_old_copy_is_refused_however_often_it_is_started() {
    let mut world = World::of(3).await;
    world.kill(3).await;
    let backup = world.disk(3).snapshot();
    world.bring_in(3).await;
    world.kill(3).await;

    world.disk(3).restore(&backup);
    world.isolate(3);
    for _ in 0..3 {
        world.start(3).await;
        pass(2).await;
        world.kill(3).await;
    }
    world.heal();
    world.start(3).await;
    assert_exposed(&mut world, 3).await;
    assert_eq!((world.failure(1), world.failure(2)), (None, None));

    world.isolate(3);
    assert!(world.try_start(3).await.unwrap_err().message().contains("an old copy"), "it needs no second witness");
}

#[tokio::test(start_paused = true)]
async fn the_current_directory_can_be_put_back_after_an_old_copy() {
    let mut world = World::of(3).await;
    let backup = world.disk(3).snapshot();
    pass(2).await;
    world.kill(3).await;
    let current = world.disk(3).snapshot();

    world.disk(3).restore(&backup);
    world.start(3).await;
    assert_exposed(&mut world, 3).await;
    world.disk(3).restore(&current);
    world.bring_in(3).await;
}

#[tokio::test(start_paused = true)]
async fn a_copy_from_before_an_upgrade_is_refused_after_it() {
    let mut world = World::new(3);
    world.machines.values_mut().for_each(|machine| machine.max_format_level = FormatLevel::ONE);
    let mut world = world.founded().await;
    assert!(world.disk(3).files().iter().all(|(path, _)| path != "history"));
    let backup = world.disk(3).snapshot();
    for label in 1..=3 {
        world.kill(label).await;
        world.machines.get_mut(&label).unwrap().max_format_level = FormatLevel::TWO;
        world.bring_in(label).await;
    }
    pass(2).await;
    assert!((1..=3).all(|label| world.failure(label).is_none()));

    world.kill(1).await;
    world.kill(3).await;
    world.disk(3).restore(&backup);
    world.start(3).await;
    assert_exposed(&mut world, 3).await;
    assert!(world.node(2).leader().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_member_that_knows_nothing_against_an_old_copy_cannot_use_it_before_the_others_have_spoken() {
    let mut world = World::of(5).await;
    let restored = world.node(3).me();
    world.kill(4).await;
    let backup = world.disk(3).snapshot();
    pass(2).await;
    world.kill(3).await;
    world.start(4).await;
    world.ready().await;

    world.disk(3).restore(&backup);
    for witness in [1, 2, 5] {
        world.cut(witness, 3);
        world.cut(3, witness);
    }
    world.start(3).await;
    let refusal = world.peers(4).call(restored, &SurveyRequest {}, world.config.liveness_timeout).await.unwrap_err();
    assert!(refusal.message().contains("has yet to hear"), "{refusal}");
    world.heal();
    assert_exposed(&mut world, 3).await;
}

#[tokio::test(start_paused = true)]
async fn a_power_cut_at_any_write_is_not_taken_for_an_old_copy() {
    let mut world = World::of(3).await;
    for changes in 0..40 {
        world.kill(3).await;
        world.start(3).await;
        world.disk(3).power_cut_after(changes);
        world.until("the power fails", || world.disk(3).lost_power()).await;
        assert!(world.failure(3).is_none_or(|why| !why.contains("an old copy")), "after {changes} changes");
    }
    world.kill(3).await;
    world.bring_in(3).await;
}
