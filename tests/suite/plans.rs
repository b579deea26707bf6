//! The plans of the hot queries, pinned by what they read: none may grow with the runs that are stored.

use waypost::{Approval, Client, Decision, Queue, Reason, Registry, Result, Run, RunFilter, Status};

use crate::support::*;

/// So many runs have ended, as many are asleep, and as many await someone else's approval.
const STORED: u64 = 10_000;

async fn approved(run: &Run<World>, (): ()) -> Result<()> {
    run.child("child", &()).await?;
    run.recv::<()>("go").await;
    Ok(run.step("pay", &(), echo).approval(Approval::by("finance")).await?)
}

async fn fill(db: &Db) {
    let kinds = "(values ('completed', null, null), ('waiting', null, 1e15), ('interrupted', 'approval_required', null))";
    // One statement, so that filling reads no table.
    let fill = format!(
        "with runs as (
            insert into @run (id, workflow, status, reason, due, created, updated, tail)
            select status || n, 'w', status, reason, due, 0, 0, 1 from generate_series(1, {STORED}) n, {kinds} k (status, reason, due)
            returning key, id, reason
         ), logs as (insert into @log select key, 1, '', '', '' from runs),
         tags as (insert into @tag select key, 'filler' from runs),
         messages as (insert into @inbox (run, number, sent, id, header) select key, 1, 0, '', '' from runs),
         requests as (
            insert into @request (run, created, open, id, action, standing, payload)
            select key, 0, reason is not null, id, '', '', '' from runs returning position, open
         )
         insert into @audience select position, 0, null, 'others', '' from requests where open"
    );
    db.sql(&fill).await.unwrap();
}

/// Takes a run to its end by each way of starting one: in the worker, through the database, and through a queue.
async fn work(beside: &Client, apart: &Client, approver: &Client, round: &str) {
    let starts = [beside.start("w", &()), apart.start("w", &()), apart.start("w", &()).queue("q")];
    for (number, start) in starts.into_iter().enumerate() {
        let id = format!("{round}-{number}");
        start.id(&id).label("round", round).await.unwrap();
        until_status(apart, &id, Status::Waiting).await;
        apart.signal(&id, "go", &()).await.unwrap();
        interrupted(apart, &id, Reason::ApprovalRequired).await;
        let request = approver.approvals_page(None, true, None, 5).await.unwrap().items.remove(0);
        approver.decide(request.id, Decision::Approve).await.unwrap();
        apart.result::<()>(&id).await.unwrap();
    }
    for filter in [
        RunFilter::default(),
        RunFilter { workflow: Some("child".into()), ..RunFilter::default() },
        RunFilter { status: Some(Status::Failed), ..RunFilter::default() },
        RunFilter { labels: vec![("round".into(), round.into())], ..RunFilter::default() },
    ] {
        apart.runs_page(filter, None, 5).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_hot_query_reads_the_stored_runs_whether_planned_on_empty_tables_or_full_ones() {
    let db = Db::postgres();
    let child = async |_: &Run<World>, (): ()| Ok(());
    let worker =
        db.worker(Registry::new(World::default()).workflow("w", approved).workflow("child", child)).await;
    let (beside, apart) = (worker.client(), db.client().await);
    let approver = person(&apart, "lead", &["finance"]).await;
    apart.set_queue(Queue::new("q").concurrency(2)).await.unwrap();
    soon(work(&beside, &apart, &approver, "empty")).await;
    fill(&db).await;
    soon(work(&beside, &apart, &approver, "filled")).await;
    db.sql("analyze @run, @log, @tag, @inbox, @request, @audience").await.unwrap();
    soon(work(&beside, &apart, &approver, "analysed")).await;
    worker.drain().await.unwrap();

    // A backend has reported what it read by the time that it has gone.
    let schema = db.schema.as_ref().unwrap();
    let end = format!(
        "select pg_terminate_backend(pid)::text from pg_stat_activity where application_name = '{schema}'"
    );
    until(async || db.sql(&end).await.unwrap().is_empty()).await;
    for table in ["run", "log", "tag", "inbox", "request", "audience"] {
        let read = format!(
            "select (seq_tup_read + (select sum(idx_tup_read) from pg_stat_user_indexes where relid = t.relid))::text
             from pg_stat_user_tables t where relid = '@{table}'::regclass"
        );
        let read = db.sql(&read).await.unwrap()[0].parse::<u64>().unwrap();
        assert!((1..STORED).contains(&read), "{read} rows of {table} were read");
    }
}
