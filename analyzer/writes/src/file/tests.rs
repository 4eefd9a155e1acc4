//! Damaged traces give an error or a comparison, and never a panic or a hang.

use std::io::{Read, Write};
use std::path::Path;

use flate2::Compression;
use flate2::read::ZlibDecoder;
use flate2::write::ZlibEncoder;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::{Error, compare, render};

const SITES: u32 = 6;

fn random_event(random: &mut SmallRng) -> Event {
    let (site, other) = (random.random_range(0..SITES), random.random_range(0..SITES));
    if random.random() {
        return Event::Step(Step { from: site, to: other, stack_pointer: random.random_range(0..3) << 62 });
    }
    Event::Write(BlockWrite {
        site,
        block: random.random_range(0..4) << 58,
        outcome: [Outcome::Changed, Outcome::Stayed, Outcome::Returned][other as usize % 3],
        miss: random.random_range(1..=BlockWrite::FAR_MISS),
        is_mask: random.random(),
        is_masked: random.random(),
        is_sliver: random.random(),
    })
}

/// A trace of two threads that both have these events.
fn stored(events: &[Event], is_hardened: bool) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace");
    let mut writer = Writer::create(&path).unwrap();
    for thread in [writer.add_thread(), writer.add_thread()] {
        events.iter().for_each(|&event| writer.push(thread, event));
    }
    let site = |offset| Site { offset, stores_secret: true, ..Site::default() };
    let mut index = Index {
        modules: vec![Module { source_sha256: is_hardened.then(String::new), ..Module::default() }],
        sites: (0..SITES.into()).map(site).collect(),
        threads: ["1", "1.1"].map(|name| Thread { name: name.into(), chunks: 0 }).into(),
        knows_secrets: true,
        ..Index::default()
    };
    writer.finish(&mut index).unwrap();
    std::fs::read(path).unwrap()
}

fn mutate(bytes: &mut Vec<u8>, random: &mut SmallRng) {
    let [at, other] = [(); 2].map(|()| random.random_range(0..bytes.len()));
    match random.random_range(0..5) {
        0 => bytes[at] = random.random(),
        1 => bytes[at] = bytes[other],
        2 => bytes[at] ^= 1 << (other % 3),
        3 => drop(bytes.drain(at.min(other)..at.max(other))),
        _ => drop(bytes.splice(at..at, vec![bytes[other]; other % 12])),
    }
}

/// Changes one chunk under its checksum, which would stop nearly every change to the file itself.
fn mutate_inside(file: &[u8], random: &mut SmallRng) -> Vec<u8> {
    let (header, mut rest) = file.split_at(MAGIC.len() + 4);
    let mut mutated = header.to_vec();
    for chunks_before_victim in (-3..=random.random_range(0..3)).rev() {
        let Some(([thread @ .., a, b, c, d], after)) = rest.split_first_chunk::<8>() else { break };
        let (packed, next) = after.split_at(u32::from_le_bytes([*a, *b, *c, *d]) as usize);
        let mut bytes = Vec::new();
        ZlibDecoder::new(packed).read_to_end(&mut bytes).unwrap();
        if chunks_before_victim == 0 {
            mutate(&mut bytes, random);
        }
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::none());
        encoder.write_all(&bytes).unwrap();
        let packed = encoder.finish().unwrap();
        mutated.extend([&thread[..], &(packed.len() as u32).to_le_bytes(), &packed].concat());
        rest = next;
    }
    mutated
}

fn read(bytes: &[u8]) -> Result<Trace, Error> {
    Trace::from_bytes(bytes, Path::new("trace"))
}

#[test]
fn events_come_back_across_chunks() {
    let mut random = SmallRng::seed_from_u64(1);
    let events = Vec::from_iter((0..60_000).map(|_| random_event(&mut random)));
    let trace = read(&stored(&events, false)).unwrap();
    assert!(trace.index.threads[1].chunks > 1);
    let mut stream = trace.events(1);
    assert!(std::iter::from_fn(|| stream.read().unwrap()).eq(events));
}

#[test]
fn mutated_traces_compare_or_fail_in_one_line() {
    let mut random = SmallRng::seed_from_u64(1);
    let events = Vec::from_iter((0..120).map(|_| random_event(&mut random)));
    let files = [false, true].map(|is_hardened| stored(&events, is_hardened));
    let intact = files.each_ref().map(|file| read(file).unwrap());
    let (mut compared, mut refused) = (0, 0);
    for trial in 0..2000 {
        let mut file = files[trial % 2].clone();
        if trial % 3 == 0 {
            mutate(&mut file, &mut random);
        } else {
            file = mutate_inside(&file, &mut random);
        }
        match read(&file).and_then(|trace| compare([&trace, &intact[trial / 2 % 2]], true)) {
            Ok(comparison) => {
                compared += 1;
                assert!(
                    [render::text, render::json, render::html].iter().all(|it| !it(&comparison).is_empty())
                );
            }
            Err(error) => {
                refused += 1;
                assert!(!error.to_string().contains('\n'), "{error}");
            }
        }
    }
    assert!(compared > 200 && refused > 200, "{compared} compared, {refused} refused");
}
