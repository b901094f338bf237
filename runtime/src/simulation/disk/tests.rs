use std::{collections::BTreeSet, io::ErrorKind, time::Duration};

use super::{SimDisk, contents::SECTOR};
use crate::disk::Disk;

/// Everything that `path` may hold after `story` and a power cut.
fn outcomes(path: &str, story: impl Fn(&SimDisk, &dyn Disk)) -> BTreeSet<Option<Vec<u8>>> {
    let outcome = |seed| {
        let disk = SimDisk::new(seed);
        story(&disk, &*disk.mount());
        disk.power_cut();
        disk.mount().read_whole(path).unwrap()
    };
    (0..400).map(outcome).collect()
}

fn sectors(fills: &[u8]) -> Vec<u8> {
    fills.iter().flat_map(|fill| [*fill; SECTOR]).collect()
}

fn any_of(files: &[&[u8]]) -> BTreeSet<Option<Vec<u8>>> {
    files.iter().map(|fills| Some(sectors(fills))).collect()
}

#[test]
fn unsynced_sectors_land_in_any_order() {
    let seen = outcomes("f", |_, disk| {
        disk.replace("f", &sectors(&[1, 1])).unwrap();
        disk.open("f").unwrap().write_at(&sectors(&[2, 2]), 0).unwrap();
    });
    assert_eq!(seen, any_of(&[&[1, 1], &[1, 2], &[2, 1], &[2, 2]]));
}

#[test]
fn a_sector_may_land_as_it_was_between_two_writes() {
    let seen = outcomes("f", |_, disk| {
        disk.replace("f", &sectors(&[1])).unwrap();
        (2..=3).for_each(|fill| disk.open("f").unwrap().write_at(&sectors(&[fill]), 0).unwrap());
    });
    assert_eq!(seen, any_of(&[&[1], &[2], &[3]]));
}

#[test]
fn a_length_may_land_without_its_bytes_and_a_cut_may_be_undone() {
    let grown = outcomes("f", |_, disk| {
        disk.replace("f", &sectors(&[1])).unwrap();
        disk.open("f").unwrap().write_at(&sectors(&[2]), SECTOR as u64).unwrap();
    });
    assert_eq!(grown, any_of(&[&[1], &[1, 0], &[1, 2]]));

    let cut = outcomes("f", |_, disk| {
        disk.replace("f", &sectors(&[1, 1])).unwrap();
        disk.open("f").unwrap().resize(SECTOR as u64).unwrap();
    });
    assert_eq!(cut, any_of(&[&[1], &[1, 1]]));
}

#[test]
fn a_synced_file_is_lost_with_a_directory_that_was_not_synced() {
    let story = |sync_root| {
        outcomes("d/f", |_, disk| {
            assert_eq!(disk.create("d/f").err().unwrap().kind(), ErrorKind::NotFound);
            disk.create_dir("d").unwrap();
            disk.replace("d/f", b"x").unwrap();
            if sync_root {
                disk.sync_dir("").unwrap();
            }
        })
    };
    assert_eq!(story(false), [None, Some(b"x".to_vec())].into());
    assert_eq!(story(true), [Some(b"x".to_vec())].into());
}

#[test]
fn replacing_a_file_is_atomic_wherever_the_power_fails() {
    let mut seen = BTreeSet::new();
    for changes in 0..5 {
        seen.extend(outcomes("f", |sim, disk| {
            disk.replace("f", &sectors(&[1, 1])).unwrap();
            sim.power_cut_after(changes);
            assert!(disk.replace("f", &sectors(&[2, 2])).is_err() && sim.lost_power());
        }));
    }
    assert_eq!(seen, any_of(&[&[1, 1], &[2, 2]]));
}

#[test]
fn a_crash_keeps_the_cache_unsynced_and_kills_old_handles() {
    let seen = outcomes("f", |sim, disk| {
        disk.replace("f", &sectors(&[1])).unwrap();
        let file = disk.open("f").unwrap();
        file.write_at(&sectors(&[2]), 0).unwrap();
        assert_eq!(sim.mount().read_whole("f").unwrap(), Some(sectors(&[2])));
        assert!(file.sync().is_err() && disk.list("").is_err());
    });
    assert_eq!(seen, any_of(&[&[1], &[2]]));
}

#[test]
fn a_sync_after_a_failed_one_succeeds_without_saving_what_the_cache_shows() {
    let story = |write_again| {
        outcomes("f", |sim, disk| {
            disk.replace("f", &sectors(&[1])).unwrap();
            let file = disk.open("f").unwrap();
            file.write_at(&sectors(&[2]), 0).unwrap();
            sim.fail_next_sync("f");
            assert!(file.sync().is_err());
            assert_eq!(disk.read_whole("f").unwrap(), Some(sectors(&[2])));
            if write_again {
                file.write_at(&sectors(&[2]), 0).unwrap();
            }
            file.sync().unwrap();
        })
    };
    assert_eq!(story(false), any_of(&[&[1], &[2]]));
    assert_eq!(story(true), any_of(&[&[2]]));
}

#[test]
fn a_full_disk_refuses_growth_but_not_overwrites() {
    let sim = SimDisk::new(0);
    let disk = sim.mount();
    sim.set_capacity(10);
    let file = disk.create("f").unwrap();
    assert_eq!(file.write_at(&[1; 12], 0).unwrap_err().kind(), ErrorKind::StorageFull);
    file.write_at(&[2; 10], 0).unwrap();
    disk.remove("f").unwrap();
    assert_eq!(disk.space().unwrap().free, 10);
}

#[test]
fn a_flipped_bit_outlasts_a_power_cut() {
    let sim = SimDisk::new(0);
    sim.mount().replace("f", &[0; 100]).unwrap();
    let (path, position) = sim.flip_random_bit("").unwrap();
    sim.power_cut();
    let bytes = sim.inspect().read_whole(&path).unwrap().unwrap();
    assert_eq!(bytes[position as usize].count_ones(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stall_holds_up_all_work_until_it_ends() {
    let sim = SimDisk::new(0);
    let disk = sim.mount();
    sim.stall(Duration::from_millis(100));
    assert_eq!(disk.simulated_delay(), Some(Duration::from_millis(101)));
    tokio::time::sleep(Duration::from_millis(60)).await;
    assert_eq!(disk.simulated_delay(), Some(Duration::from_millis(41)));
}
