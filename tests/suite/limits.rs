//! Bad input: damaged bundles and cursors, and each stated limit under a cap on memory and time.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use waypost::limits::{DEFAULT_PAYLOAD_BYTES, IDENTIFIER_BYTES, JSON_DEPTH, LABELS, MESSAGE_BYTES};
use waypost::{Checkpoint, Cursor, EvidenceCursor, PublicKey};

use crate::support::*;

/// `text` with a few of its words or characters changed.
fn damaged(text: &str, dice: &mut StdRng) -> String {
    const WORDS: [&str; 14] = [
        "",
        "0",
        "1",
        "-1",
        "18446744073709551615",
        "9223372036854775807",
        "1e999",
        "null",
        "[]",
        "\"\"",
        "\n",
        ".",
        "é",
        "==",
    ];
    let mut words = Vec::from_iter(text.split_inclusive(|c: char| !c.is_alphanumeric()).map(String::from));
    for _ in 0..dice.random_range(1..4) {
        let (at, other) = (dice.random_range(0..words.len()), words.choose(dice).unwrap().clone());
        let end = words[at].trim_start_matches(char::is_alphanumeric).to_owned();
        words[at] =
            if dice.random_ratio(1, 4) { other } else { format!("{}{end}", WORDS.choose(dice).unwrap()) };
    }
    words.concat()
}

#[tokio::test]
async fn no_damage_to_a_bundle_a_checkpoint_or_a_cursor_makes_its_reader_panic() {
    let db = Db::sqlite();
    let client = crate::exports::history(&db).await;
    db.cli(&["export", "r", "f", "--out", "bundle"]).await.exits(0);
    let [bundle, checkpoint, public] =
        ["bundle", "kept", "key.pub"].map(|name| std::fs::read_to_string(db.path(name)).unwrap());
    assert!(waypost::verify_bundle(bundle.as_bytes(), None).unwrap().ok);
    let (rounds, mut refused) =
        (std::env::var("FUZZ_ROUNDS").map_or(500, |rounds| rounds.parse().unwrap()), 0);
    for seed in 0..rounds {
        let dice = &mut StdRng::seed_from_u64(seed);
        refused += u64::from(
            !waypost::verify_bundle(damaged(&bundle, dice).as_bytes(), None).is_ok_and(|found| found.ok),
        );
        drop((damaged(&checkpoint, dice).parse::<Checkpoint>(), damaged(&public, dice).parse::<PublicKey>()));
        let cursor = damaged(["12.3", "12.3.1"].choose(dice).unwrap(), dice);
        drop((cursor.parse::<waypost::agent::Position>(), cursor.parse::<EvidenceCursor>()));
        if let Ok(cursor) = cursor.parse::<Cursor>() {
            futures::StreamExt::count(client.stream_so_far("r", cursor)).await;
        }
    }
    assert!(refused > rounds * 8 / 10, "{refused}");
}

#[tokio::test]
async fn each_limit_takes_its_largest_and_refuses_more_in_little_memory_and_time() {
    let db = Db::sqlite();
    let capped = async |args: &[&str]| {
        let mut command = tokio::process::Command::new("sh");
        command.args([
            "-c",
            r#"ulimit -d 400000 && ulimit -t 30 && exec "$0" "$@""#,
            env!("CARGO_BIN_EXE_waypost"),
        ]);
        Output::of(
            command
                .args(args)
                .env("WAYPOST_DB", &db.url)
                .env("TOKIO_WORKER_THREADS", "2")
                .current_dir(db.path("")),
        )
        .await
    };
    let start = async |input: String| {
        std::fs::write(db.path("input"), input).unwrap();
        capped(&["start", "w", "--input", "@input"]).await
    };
    let (text, nest) = (
        |bytes: usize| format!("\"{}\"", "x".repeat(bytes - 2)),
        |depth| "[".repeat(depth) + &"]".repeat(depth),
    );
    start(text(DEFAULT_PAYLOAD_BYTES)).await.exits(0);
    start(nest(JSON_DEPTH)).await.exits(0);
    for times in [1, 100] {
        start(text(DEFAULT_PAYLOAD_BYTES * times.min(10) + 1)).await.refuses(1, "limit");
        start(nest(JSON_DEPTH * times * times + 1)).await.refuses(1, "100");
    }
    capped(&["start", "w", "--input", "@/dev/zero"]).await.refuses(1, "limit");

    let labels = |count| Vec::from_iter((0..count).map(|n| format!("--label=l{n}=v")));
    for (more, code) in [(0, 0), (1, 1)] {
        let (id, comment) = ("i".repeat(IDENTIFIER_BYTES + more), "c".repeat(MESSAGE_BYTES + more));
        capped(&["start", "w", "--input", "1", "--id", &id]).await.exits(code);
        capped(&["pause", &id[..IDENTIFIER_BYTES], "--comment", &comment]).await.exits(code);
        let labels = labels(LABELS + more);
        capped(&Vec::from_iter(
            ["start", "w", "--input", "1"].into_iter().chain(labels.iter().map(String::as_str)),
        ))
        .await
        .exits(code);
        capped(&["queue", "set", "q", "--concurrency", &(1_000_000 + more).to_string()]).await.exits(code);
    }
    assert_eq!(db.sql("select id from @run").await.unwrap().len(), 4);
}
