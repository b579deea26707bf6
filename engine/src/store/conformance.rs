//! The suite that every store must pass. In a test crate that depends on tokio:
//! `store_conformance!(open().await)`, where the expression gives an empty `Arc<dyn Store>` and
//! anything that must outlive it.
#![allow(missing_docs, clippy::unwrap_used, reason = "these are tests, named as sentences")]

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use super::*;
use crate::log::{Actor, Commit, Decision, Digest};
use crate::{Reason, Status};

/// Defines one test for each case of the [conformance suite](crate::store::conformance).
#[macro_export]
macro_rules! store_conformance {
    ($open:expr) => {
        $crate::store_conformance!($open;
            bytes_come_back_exactly_and_in_parts, an_id_is_taken_once, a_seq_is_taken_once_and_its_group_fails_whole,
            nothing_is_written_without_the_lease, a_change_yields_to_a_new_message_and_its_group_goes_on,
            a_message_is_accepted_once_and_wakes_its_run, concurrent_messages_are_numbered_densely,
            a_claim_takes_what_is_due_and_wanted, concurrent_claims_never_share_a_run,
            reaping_frees_only_the_runs_of_ended_leases, a_run_set_aside_comes_back_when_due,
            requests_open_and_close, a_request_is_listed_for_its_audience, a_message_can_set_the_status,
            an_append_tells_of_urgent_messages_and_of_the_admin_log, runs_are_claimed_by_their_obstacles,
            a_writer_with_no_lease_changes_only_a_run_with_no_owner, runs_are_listed_newest_first, a_tail_is_what_follows_a_cursor, a_run_can_limit_its_signals, hints_reach_subscribers);
    };
    ($open:expr; $($case:ident),*) => {$(
        #[tokio::test]
        async fn $case() {
            let (store, _guard) = $open;
            $crate::store::conformance::$case(&*store).await;
        }
    )*};
}

const HOUR: Duration = Duration::from_secs(3600);

fn commit(seq: u64) -> Commit {
    Commit {
        seq,
        headers: vec![0, 255, seq as u8],
        payloads: b"\0'\\".to_vec(),
        hash: Digest([seq as u8; 32]),
    }
}

fn write(target: Target, seq: u64, change: Option<Change>) -> Write {
    Write::new(target, commit(seq), change)
}

fn birth(id: &str, workflow: &str, change: Change) -> Write {
    write(Target::New { id: id.into(), workflow: workflow.into(), line: None }, 1, Some(change))
}

fn more(run: RunKey, seq: u64, change: Option<Change>) -> Write {
    write(Target::Existing(run), seq, change)
}

fn post(run: &str, id: &str) -> Post {
    let envelope = Envelope { id: id.into(), header: vec![0, 1], payload: Some(vec![0]) };
    Post::new(run.into(), envelope)
}

async fn append(
    store: &dyn Store,
    worker: Option<WorkerId>,
    writes: Vec<Write>,
) -> Result<Vec<Option<RunKey>>, StoreError> {
    store
        .append(worker, &writes.into_iter().map(Arc::new).collect::<Vec<_>>())
        .await
        .map(|appended| appended.keys)
}

async fn hire(store: &dyn Store, id: i64, lease: Duration) -> WorkerId {
    let row = WorkerRow { id: WorkerId(id), build: "b".into(), workflows: vec!["w".into()], lease };
    store.leases().acquire(&row).await.unwrap();
    row.id
}

async fn held(store: &dyn Store, worker: WorkerId, id: &str) -> RunKey {
    append(store, Some(worker), vec![birth(id, "w", Change::to(Status::Running))]).await.unwrap()[0].unwrap()
}

async fn load(store: &dyn Store, id: &str, part: Part) -> Loaded {
    store.load(&[id.into(), "absent".into()], part).await.unwrap().pop().unwrap()
}

async fn claim(
    store: &dyn Store,
    worker: WorkerId,
    strikes: u32,
    limit: usize,
) -> Result<Vec<String>, StoreError> {
    take(store, worker, Wanted::Due(strikes..strikes + 1), limit).await
}

async fn take(
    store: &dyn Store,
    worker: WorkerId,
    wanted: Wanted<'_>,
    limit: usize,
) -> Result<Vec<String>, StoreError> {
    let claim = Claim { worker, workflows: &["w".into(), "v".into()], wanted, limit };
    let mut ids: Vec<_> = store.claim(&claim).await?.iter().map(ToString::to_string).collect();
    ids.sort();
    Ok(ids)
}

pub async fn bytes_come_back_exactly_and_in_parts(store: &dyn Store) {
    let (worker, id) = (hire(store, 1, HOUR).await, "it's {\"a\",b} @ é");
    let run = held(store, worker, id).await;
    append(store, Some(worker), vec![more(run, 4, None)]).await.unwrap();
    assert!(load(store, id, Part::Ending).await.commits.is_empty());
    append(store, Some(worker), vec![more(run, 6, Some(Change::to(Status::Completed)))]).await.unwrap();

    let all = load(store, id, Part::ALL).await;
    assert_eq!((&*all.row.id, all.row.owner, all.row.tail), (id, None, 6));
    assert_eq!(all.commits, [commit(1), commit(4), commit(6)]);
    assert_eq!(load(store, id, Part::commit(4)).await.commits, [commit(4)]);
    assert_eq!(load(store, id, Part::Last { up_to: 99, commits: 2 }).await.commits, [commit(4), commit(6)]);
    assert_eq!(load(store, id, Part::Last { up_to: 5, commits: 1 }).await.commits, [commit(4)]);
    assert_eq!(
        load(store, id, Part::Last { up_to: 5, commits: u64::MAX }).await.commits,
        [commit(1), commit(4)]
    );
    assert_eq!(load(store, id, Part::Ending).await.commits, [commit(6)]);
    assert!(load(store, id, Part::ROW).await.commits.is_empty());
}

pub async fn an_id_is_taken_once(store: &dyn Store) {
    let queued = |id, workflow| birth(id, workflow, Change::to(Status::Queued));
    let keys = append(store, None, vec![queued("b", "first"), queued("a", "w"), queued("b", "second")])
        .await
        .unwrap();
    assert_eq!(keys.iter().map(Option::is_some).collect::<Vec<_>>(), [true, true, false]);
    assert_eq!(append(store, None, vec![queued("b", "third")]).await.unwrap(), [None]);
    let run = load(store, "b", Part::ALL).await;
    assert_eq!((Some(run.row.key), &*run.row.workflow, run.commits.len()), (keys[0], "first", 1));
}

pub async fn a_seq_is_taken_once_and_its_group_fails_whole(store: &dyn Store) {
    let worker = hire(store, 1, HOUR).await;
    let (a, b) = (held(store, worker, "a").await, held(store, worker, "b").await);
    let group = vec![more(a, 2, Some(Change::to(Status::Completed))), more(b, 1, None)];
    assert!(matches!(append(store, Some(worker), group).await, Err(StoreError::Failed(_))));
    let a = load(store, "a", Part::ALL).await;
    assert_eq!((a.row.status, a.commits.len()), (Status::Running, 1));
}

pub async fn nothing_is_written_without_the_lease(store: &dyn Store) {
    let worker = hire(store, 1, HOUR).await;
    let run = held(store, worker, "a").await;
    append(store, None, vec![birth("b", "w", Change::to(Status::Queued))]).await.unwrap();
    store.leases().surrender(worker).await.unwrap();

    assert_eq!(append(store, Some(worker), vec![more(run, 2, None)]).await, Err(StoreError::Fenced));
    assert_eq!(claim(store, worker, 0, 9).await, Err(StoreError::Fenced));
    assert_eq!(store.set_aside(worker, run, Timestamp(0)).await, Err(StoreError::Fenced));
    assert_eq!(store.leases().renew(worker).await, Err(StoreError::Fenced));
    assert_eq!(load(store, "a", Part::ALL).await.commits.len(), 1);
    assert_eq!(load(store, "b", Part::ROW).await.row.owner, None);
}

pub async fn a_change_yields_to_a_new_message_and_its_group_goes_on(store: &dyn Store) {
    let (worker, other) = (hire(store, 1, HOUR).await, hire(store, 2, HOUR).await);
    let (a, b, c) =
        (held(store, worker, "a").await, held(store, worker, "b").await, held(store, other, "c").await);
    assert_eq!(store.send(&post("a", "m")).await.unwrap(), Sent::Accepted { held: true });
    assert_eq!(store.owned(other).await.unwrap(), [("c".into(), 0)]);

    let park =
        |run, seen| more(run, 2, Some(Change { expected_inbox: Some(seen), ..Change::to(Status::Waiting) }));
    assert_eq!(
        append(store, Some(worker), vec![park(a, 0), park(b, 0), park(c, 0)]).await.unwrap(),
        [None, Some(b), None]
    );
    assert_eq!(load(store, "a", Part::ALL).await.commits.len(), 1);
    assert_eq!(store.owned(worker).await.unwrap(), [("a".into(), 1)]);
    assert_eq!(append(store, Some(worker), vec![park(a, 1)]).await.unwrap(), [Some(a)]);
}

pub async fn a_message_is_accepted_once_and_wakes_its_run(store: &dyn Store) {
    let interrupted = Change { reason: Some(Reason::Diverged), ..Change::to(Status::Interrupted) };
    append(store, None, vec![birth("a", "w", interrupted), birth("z", "w", Change::to(Status::Failed))])
        .await
        .unwrap();
    assert_eq!(store.send(&post("absent", "m")).await.unwrap(), Sent::NoRun);
    assert_eq!(store.send(&post("z", "m")).await.unwrap(), Sent::Ended);
    assert_eq!(store.send(&Post { expected_inbox: Some(1), ..post("a", "m") }).await.unwrap(), Sent::Stale);
    assert_eq!(load(store, "a", Part::ROW).await.row.reason, Some(Reason::Diverged));

    assert_eq!(store.send(&post("a", "m")).await.unwrap(), Sent::Accepted { held: false });
    assert_eq!(store.send(&post("a", "m")).await.unwrap(), Sent::Duplicate(post("a", "m").envelope));
    let Loaded { row, inbox, now, .. } = load(store, "a", Part::ALL).await;
    assert_eq!((row.status, row.reason, row.inbox, inbox.len()), (Status::Queued, None, 1, 1));
    assert!(row.due.unwrap() <= now && inbox[0].sent <= now);

    store.send(&Post { after_end: true, ..post("z", "m") }).await.unwrap();
    let ended = load(store, "z", Part::ROW).await.row;
    assert_eq!((ended.status, ended.due, ended.inbox), (Status::Failed, None, 1));
}

pub async fn concurrent_messages_are_numbered_densely(store: &dyn Store) {
    append(store, None, vec![birth("a", "w", Change::to(Status::Waiting))]).await.unwrap();
    join_all((0..40).map(async |n| store.send(&post("a", &(n / 2).to_string())).await.unwrap())).await;
    let inbox = load(store, "a", Part::messages_after(5)).await.inbox;
    assert!(inbox.iter().map(|message| message.number).eq(6..=20));
}

pub async fn a_claim_takes_what_is_due_and_wanted(store: &dyn Store) {
    let due = |at| Change { due: Some(Timestamp(at)), ..Change::to(Status::Waiting) };
    let runs = [("c", "w", due(3)), ("a", "v", due(1)), ("b", "w", due(2)), ("later", "w", due(i64::MAX))];
    let never = [("theirs", "x", due(0)), ("parked", "w", Change::to(Status::Waiting))];
    append(
        store,
        None,
        runs.into_iter().chain(never).map(|(id, of, change)| birth(id, of, change)).collect(),
    )
    .await
    .unwrap();

    let worker = hire(store, 1, HOUR).await;
    assert!(claim(store, worker, 1, 9).await.unwrap().is_empty());
    assert_eq!(claim(store, worker, 0, 2).await.unwrap(), ["a", "b"]);
    assert_eq!(claim(store, worker, 0, 9).await.unwrap(), ["c"]);
    let row = load(store, "a", Part::ROW).await.row;
    assert_eq!((row.status, row.owner, row.due), (Status::Running, Some(worker), None));
}

pub async fn concurrent_claims_never_share_a_run(store: &dyn Store) {
    append(store, None, (0..200).map(|n| birth(&n.to_string(), "w", Change::to(Status::Queued))).collect())
        .await
        .unwrap();
    let take_all = async |id| {
        let (worker, mut taken) = (hire(store, id, HOUR).await, Vec::new());
        loop {
            match claim(store, worker, 0, 7).await.unwrap() {
                none if none.is_empty() => return taken,
                some => taken.extend(some),
            }
        }
    };
    let taken = join_all((1..=4).map(take_all)).await.concat();
    assert_eq!((taken.len(), std::collections::BTreeSet::from_iter(&taken).len()), (200, 200));
}

pub async fn reaping_frees_only_the_runs_of_ended_leases(store: &dyn Store) {
    let (alive, dead, leases) =
        (hire(store, 1, HOUR).await, hire(store, 2, Duration::from_millis(1)).await, store.leases());
    held(store, alive, "kept").await;
    let run = held(store, dead, "lost").await;
    let renewed = leases.renew(dead).await.unwrap();
    while leases.renew(alive).await.unwrap().0 <= renewed.0 + 2 {}
    assert_eq!(store.workers().await.unwrap().iter().map(|worker| worker.id).collect::<Vec<_>>(), [alive]);

    let now = leases.renew(alive).await.unwrap();
    assert_eq!(leases.reap(now..now).await.unwrap(), 0, "the database has only just come back");
    assert_eq!(
        leases.reap(Timestamp(0)..renewed).await.unwrap(),
        0,
        "it may have stalled since the reaper renewed"
    );
    assert_eq!(leases.reap(Timestamp(0)..now).await.unwrap(), 1);
    assert_eq!(leases.renew(dead).await, Err(StoreError::Fenced));
    let row = load(store, "lost", Part::ROW).await.row;
    assert_eq!((row.status, row.owner, row.strikes), (Status::Queued, None, 1));

    assert_eq!(claim(store, alive, 1, 9).await.unwrap(), ["lost"]);
    append(store, Some(alive), vec![more(run, 2, Some(Change::to(Status::Running)))]).await.unwrap();
    let row = load(store, "lost", Part::ROW).await.row;
    assert_eq!((row.owner, row.strikes), (Some(alive), 0));
}

pub async fn a_run_set_aside_comes_back_when_due(store: &dyn Store) {
    let worker = hire(store, 1, HOUR).await;
    store.set_aside(worker, held(store, worker, "a").await, Timestamp(1)).await.unwrap();
    let row = load(store, "a", Part::ROW).await.row;
    assert_eq!((row.status, row.reason, row.owner), (Status::Interrupted, Some(Reason::Quarantined), None));
    assert_eq!(claim(store, worker, 0, 9).await.unwrap(), ["a"]);
}

fn request_id(number: u8) -> RequestId {
    Digest([number; 32]).into()
}

fn listing(audience: &[(&str, i64)], barred: &str, expires: Option<i64>) -> Listing {
    let audience = audience.iter().map(|(group, since)| ((*group).into(), Timestamp(*since))).collect();
    Listing { standing: barred.into(), expires: expires.map(Timestamp), audience, barred: barred.into() }
}

fn asking(run: &str, listings: Vec<(u8, Listing)>, closed: Vec<RequestId>) -> Write {
    let open =
        |(n, listing)| (Opened { id: request_id(n), action: "pay#1".into(), payload: vec![0, n] }, listing);
    let requests = RequestChanges { opened: listings.into_iter().map(open).collect(), updated: None, closed };
    Write { requests, ..birth(run, "w", Change::to(Status::Waiting)) }
}

async fn listed(
    store: &dyn Store,
    run: Option<&str>,
    groups: Option<&[&str]>,
    after: i64,
    limit: usize,
) -> Vec<u8> {
    let audience = groups.map(|groups| Audience {
        groups: groups.iter().map(ToString::to_string).collect(),
        mark: "<me>".into(),
    });
    let rows =
        store.requests(&RequestFilter { run: run.map(String::from), audience, after, limit }).await.unwrap();
    rows.iter().map(|row| row.request.payload[1]).collect()
}

pub async fn requests_open_and_close(store: &dyn Store) {
    let plain = |numbers: &[u8]| numbers.iter().map(|n| (*n, listing(&[], "", None))).collect();
    append(store, None, vec![asking("a", plain(&[1, 2, 3]), vec![request_id(2)])]).await.unwrap();
    append(
        store,
        None,
        vec![asking("b", plain(&[4]), vec![]), asking("a", plain(&[5]), vec![request_id(1)])],
    )
    .await
    .unwrap();
    assert_eq!(listed(store, None, None, 0, 9).await, [1, 3, 4]);
    assert_eq!(
        (listed(store, None, None, 1, 1).await, listed(store, Some("b"), None, 0, 9).await),
        (vec![3], vec![4])
    );

    let decided =
        Some(Decided { request: request_id(1), decision: Decision::Modify, by: Actor::asserted("p") });
    let updated = Some((request_id(2), listing(&[("g", 0)], "", None)));
    let requests = RequestChanges { updated, ..asking("a", plain(&[6]), vec![request_id(1)]).requests };
    store.send(&Post { decided, requests, ..post("a", "m") }).await.unwrap();
    assert_eq!(
        (listed(store, Some("a"), None, 0, 9).await, listed(store, None, Some(&["g"]), 0, 9).await),
        (vec![3, 6], vec![])
    );
    assert_eq!(store.requester(request_id(1)).await.unwrap(), Some(("a".into(), "pay#1".into())));
    assert_eq!(store.requester(request_id(5)).await.unwrap(), None);
}

pub async fn a_request_is_listed_for_its_audience(store: &dyn Store) {
    let listings = vec![
        (1, listing(&[("y", 0)], "<you>", Some(i64::MAX))),
        (2, listing(&[("x", 0), ("y", 0)], "", None)),
        (3, listing(&[("x", 0)], "<you><me>", None)),
        (4, listing(&[("x", i64::MAX), ("z", 0)], "", None)),
        (5, listing(&[("x", 0)], "", Some(1))),
        (6, listing(&[("x", 0)], "", None)),
    ];
    append(store, None, vec![asking("a", listings, vec![])]).await.unwrap();
    let mine = async |run, after, limit| listed(store, run, Some(&["x", "y"]), after, limit).await;
    assert_eq!(
        [mine(None, 0, 9).await, mine(Some("a"), 0, 9).await, mine(None, 1, 1).await],
        [vec![1, 2, 6], vec![1, 2, 6], vec![2]]
    );
    assert_eq!(listed(store, None, None, 0, 9).await, [1, 2, 3, 4, 6]);

    let requests = RequestChanges {
        opened: vec![],
        updated: Some((request_id(2), listing(&[("z", 0)], "next", None))),
        closed: vec![request_id(6)],
    };
    store.send(&Post { requests, ..post("a", "m") }).await.unwrap();
    assert_eq!(
        (mine(None, 0, 9).await, listed(store, None, Some(&["z"]), 0, 9).await),
        (vec![1], vec![2, 4])
    );
    assert_eq!(
        store.requests(&RequestFilter { run: None, audience: None, after: 1, limit: 1 }).await.unwrap()[0]
            .standing,
        "next"
    );
}

pub async fn a_message_can_set_the_status(store: &dyn Store) {
    let (worker, paused, cancelling) =
        (hire(store, 1, HOUR).await, (Status::Interrupted, Some(Reason::Paused)), (Status::Cancelling, None));
    append(store, None, vec![birth("a", "w", Change::to(Status::Waiting))]).await.unwrap();
    let standing = async || load(store, "a", Part::ROW).await.row;
    let send = async |id, standing_then| {
        store.send(&Post { standing: standing_then, ..post("a", id) }).await.unwrap();
        (standing().await.status, standing().await.reason)
    };
    assert_eq!(
        store.send(&Post { before: Some(Timestamp(1)), ..post("a", "late") }).await.unwrap(),
        Sent::Stale
    );
    assert_eq!([send("1", Some(paused)).await, send("2", None).await], [paused; 2]);
    assert_eq!(claim(store, worker, 0, 9).await.unwrap(), ["a"]);
    assert_eq!(
        [send("3", Some(paused)).await, send("4", Some(cancelling)).await],
        [(Status::Running, None), cancelling]
    );

    append(store, Some(worker), vec![more(standing().await.key, 2, Some(Change::to(Status::Running)))])
        .await
        .unwrap();
    store.leases().surrender(worker).await.unwrap();
    store.leases().reap(Timestamp(0)..Timestamp(0)).await.unwrap();
    assert_eq!(send("5", None).await, cancelling);
    assert_eq!(claim(store, hire(store, 2, HOUR).await, 1, 9).await.unwrap(), ["a"]);
    assert_eq!(standing().await.status, Status::Cancelling);
}

pub async fn an_append_tells_of_urgent_messages_and_of_the_admin_log(store: &dyn Store) {
    let (worker, other) = (hire(store, 1, HOUR).await, hire(store, 2, HOUR).await);
    let (a, b, _) =
        (held(store, worker, "a").await, held(store, worker, "b").await, held(store, other, "c").await);
    for (run, id, urgent) in [("a", "1", true), ("a", "2", false), ("b", "1", false), ("c", "1", true)] {
        store.send(&Post { urgent, ..post(run, id) }).await.unwrap();
    }
    assert!(store.admin_log(0).await.unwrap().0.is_empty());
    for (seq, is_free) in [(1, true), (2, true), (2, false)] {
        assert_eq!(store.append_admin(&commit(seq)).await.unwrap(), is_free);
    }
    assert_eq!(store.admin_log(1).await.unwrap().0, [commit(2)]);

    let news = async |write| store.append(Some(worker), &[Arc::new(write)]).await.unwrap();
    assert_eq!(
        news(more(b, 2, None)).await,
        Appended { keys: vec![Some(b)], urgent: vec![(a, 2)], admin_seq: 2 }
    );
    assert_eq!(news(more(a, 2, Some(Change::to(Status::Running)))).await.urgent, [(a, 2)]);
    assert_eq!(news(more(a, 3, Some(Change::to(Status::Completed)))).await.keys, [None]);
    assert_eq!(
        news(more(a, 3, Some(Change { expected_inbox: Some(2), ..Change::to(Status::Waiting) })))
            .await
            .urgent,
        []
    );
}

pub async fn runs_are_claimed_by_their_obstacles(store: &dyn Store) {
    let runs = [("a", "w", "x"), ("b", "v", "x"), ("c", "w", "y"), ("d", "w", "x"), ("e", "theirs", "z")];
    let behind = |(id, of, obstacle): (_, _, &str)| {
        birth(id, of, Change { obstacle: Some(obstacle.into()), ..Change::to(Status::Interrupted) })
    };
    append(store, None, runs.map(behind).into()).await.unwrap();
    let obstacles = async || {
        std::collections::BTreeSet::from_iter(store.obstacles(&["w".into(), "v".into()]).await.unwrap())
    };
    assert_eq!(obstacles().await, ["x".into(), "y".into()].into());

    let worker = hire(store, 1, HOUR).await;
    assert!(claim(store, worker, 0, 9).await.unwrap().is_empty());
    assert_eq!(take(store, worker, Wanted::Behind("x"), 2).await.unwrap().len(), 2);
    assert_eq!(take(store, worker, Wanted::Behind("x"), 2).await.unwrap().len(), 1);
    assert_eq!(obstacles().await, ["y".into()].into());
}

pub async fn a_writer_with_no_lease_changes_only_a_run_with_no_owner(store: &dyn Store) {
    let owned = held(store, hire(store, 1, HOUR).await, "a").await;
    let free =
        append(store, None, vec![birth("b", "w", Change::to(Status::Queued))]).await.unwrap()[0].unwrap();
    let end = |run| more(run, 2, Some(Change::to(Status::Cancelled)));
    assert_eq!(append(store, None, vec![end(owned), end(free)]).await.unwrap(), [None, Some(free)]);
    assert_eq!(load(store, "b", Part::Ending).await.commits, [commit(2)]);
}

pub async fn runs_are_listed_newest_first(store: &dyn Store) {
    let mut keys = Vec::new();
    for (id, workflow, status) in
        [("c", "w", Status::Queued), ("a", "v", Status::Queued), ("b", "w", Status::Completed)]
    {
        keys.extend(append(store, None, vec![birth(id, workflow, Change::to(status))]).await.unwrap());
    }
    let list = async |status, workflow: Option<&str>, before, limit| {
        let rows = store
            .runs(
                &RunFilter { status, workflow: workflow.map(String::from), ..RunFilter::default() },
                before,
                limit,
            )
            .await
            .unwrap();
        rows.iter().map(|row| &*row.id).collect::<String>()
    };
    assert_eq!(list(None, None, None, 2).await, "ba");
    assert_eq!(list(None, None, keys[2], 9).await, "ac");
    assert_eq!(list(None, Some("w"), None, 9).await, "bc");
    assert_eq!(list(Some(Status::Queued), Some("w"), None, 9).await, "c");
    assert_eq!(
        store.runs(&RunFilter { open: true, ..RunFilter::default() }, None, 9).await.unwrap().len(),
        2
    );
    assert!(
        store
            .runs(&RunFilter { reason: Some(Reason::Paused), ..RunFilter::default() }, None, 9)
            .await
            .unwrap()
            .is_empty()
    );
}

pub async fn a_tail_is_what_follows_a_cursor(store: &dyn Store) {
    let (worker, at) = (hire(store, 1, HOUR).await, |seq, number| Cursor { seq, number });
    let run = held(store, worker, "a").await;
    append(store, Some(worker), vec![more(run, 4, None)]).await.unwrap();
    let chunks = [(3, 1, 0), (3, 5, 1), (4, 1, 2), (3, 5, 3)].map(|(seq, number, data)| Chunk {
        run,
        id: "a".into(),
        at: at(seq, number),
        data: vec![data],
    });
    store.emit(&chunks).await.unwrap();

    let mut tails = store
        .tails(&[("a".into(), at(3, 1)), ("absent".into(), at(0, 0)), ("a".into(), at(4, 1))])
        .await
        .unwrap();
    tails.iter_mut().flatten().for_each(|tail| tail.chunks.sort());
    let tail = |commits, chunks| Some(Tail { status: Status::Running, more: false, commits, chunks });
    assert_eq!(
        tails,
        [tail(vec![commit(4)], vec![(at(3, 5), vec![1]), (at(4, 1), vec![2])]), None, tail(vec![], vec![])]
    );
}

pub async fn a_run_can_limit_its_signals(store: &dyn Store) {
    let (worker, limit) = (hire(store, 1, HOUR).await, |names: &str| Change {
        signals: Some(names.into()),
        ..Change::to(Status::Running)
    });
    let run = append(store, Some(worker), vec![birth("a", "w", limit(""))]).await.unwrap()[0].unwrap();
    let send =
        async |name: &str| store.send(&Post { signal: Some(name.into()), ..post("a", name) }).await.unwrap();
    assert_eq!(send("go").await, Sent::Unwanted);
    for (seq, change) in [(2, limit("go\nstop")), (3, Change::to(Status::Waiting))] {
        append(store, Some(worker), vec![more(run, seq, Some(change))]).await.unwrap();
    }
    assert_eq!([send("stop").await, send("top").await], [Sent::Accepted { held: false }, Sent::Unwanted]);
}

pub async fn hints_reach_subscribers(store: &dyn Store) {
    let mut hints = store.hints();
    store.announce(Hint::Inbox("a".into()));
    let mut hint = Hint::Rescan;
    while hint == Hint::Rescan {
        hint = next_hint(&mut hints).await;
    }
    assert_eq!(hint, Hint::Inbox("a".into()));
}
