//! The expense example, in skipped time and from the command line.

#[path = "../../examples/expense/claim.rs"]
mod claim;

use claim::{App, Claim, DAY, EXPENSE, Outcome, books};
use waypost::log::Kind;
use waypost::testing::Kit;
use waypost::{Decision::*, Status, TokenSpec};

use crate::support::*;

fn claim(cents: u64) -> Claim {
    Claim { employee: "claimant".into(), purpose: "travel".into(), cents }
}

fn kit() -> Kit<App> {
    Kit::new(claim::registry)
}

fn with_role(role: &str) -> TokenSpec {
    TokenSpec::person(role).role(role)
}

fn by_finance(kit: Kit<App>) -> Kit<App> {
    kit.decide(TokenSpec::person("controller"), Approve).decide(TokenSpec::person("accountant"), Approve)
}

#[tokio::test]
async fn a_claim_is_paid_after_a_manager_and_two_in_finance() {
    let trial =
        by_finance(kit().decide(with_role("manager"), Approve)).run(EXPENSE, &claim(900)).await.unwrap();
    assert_eq!(trial.output::<Outcome>().unwrap(), Outcome::Paid { cents: 900 });
    assert_eq!(books(&trial.app).payments, ["900 to claimant"]);
}

#[tokio::test]
async fn a_claim_that_is_left_alone_is_reminded_escalated_and_then_expires_unpaid() {
    let trial = kit().run(EXPENSE, &claim(900)).await.unwrap();
    assert_eq!(
        (trial.output::<Outcome>().unwrap(), trial.elapsed.as_secs() / DAY.as_secs()),
        (Outcome::Expired, 14)
    );
    let days = |wanted: fn(&Kind) -> bool| {
        let events = trial.events.iter().filter(|event| wanted(&event.kind));
        events
            .map(|event| event.time.since(trial.events[0].time).as_secs() / DAY.as_secs())
            .collect::<Vec<_>>()
    };
    assert_eq!(days(|kind| matches!(kind, Kind::Reminded { .. })), [2, 4, 6, 8, 10, 12]);
    assert_eq!(days(|kind| matches!(kind, Kind::Escalated { .. })), [3]);
    assert!(books(&trial.app).payments.is_empty() && books(&trial.app).held.is_empty());
}

#[tokio::test]
async fn a_director_can_stand_in_for_the_manager_after_three_days_and_for_nobody_else() {
    let refusal = async |kit: Kit<App>| kit.run(EXPENSE, &claim(900)).await.err().unwrap();
    assert_contains(
        refusal(kit().skip(2 * DAY).decide(with_role("director"), Approve)).await,
        "does not include director",
    );
    let managed = kit().decide(with_role("manager"), Approve).skip(4 * DAY);
    assert_contains(
        refusal(managed.decide(with_role("director"), Approve)).await,
        "does not include director",
    );

    let trial = by_finance(kit().skip(3 * DAY).decide(with_role("director"), Approve))
        .run(EXPENSE, &claim(900))
        .await
        .unwrap();
    assert_eq!(trial.output::<Outcome>().unwrap(), Outcome::Paid { cents: 900 });
}

#[tokio::test]
async fn a_cut_in_finance_sends_the_claim_back_to_the_manager() {
    let cut = kit().decide(with_role("manager"), Approve).modify(TokenSpec::person("treasurer"), &claim(600));
    let trial =
        by_finance(cut.decide(with_role("manager"), Approve)).run(EXPENSE, &claim(900)).await.unwrap();
    assert_eq!(books(&trial.app).payments, ["600 to claimant"]);
}

#[tokio::test]
async fn cancelling_a_claim_releases_its_budget() {
    let trial = kit().decide(with_role("manager"), Cancel).run(EXPENSE, &claim(900)).await.unwrap();
    assert_eq!((trial.info.run.status, books(&trial.app).held.len()), (Status::Cancelled, 0));
}

#[tokio::test]
async fn no_crash_pays_a_claim_twice() {
    let kit = by_finance(kit().decide(with_role("manager"), Approve));
    assert_eq!(
        kit.crash_everywhere(EXPENSE, &claim(900), |app| books(app).payments.clone()).await.unwrap(),
        [""; 0]
    );
}

on_both_stores! {
    async fn a_claim_runs_from_the_command_line(db: Db) {
        let run = async |token: &str, args: &[&str]| {
            Output::of(db.example("expense", args).envs((!token.is_empty()).then_some(("WAYPOST_TOKEN", token)))).await
        };
        let token = async |name, role| run("", &["token", "create", name, "--role", role]).await.exits(0).stdout;
        let (manager, controller, treasurer) = (token("lead", "manager").await, token("controller", "finance").await, token("treasurer", "finance").await);
        let _worker = Process(db.example("expense", &["worker"]).env("RUST_LOG", "error").spawn().unwrap());
        run("", &["start", "expense", "--input", "{}"]).await.refuses(1, "missing field `employee`");
        run("", &["start", "expense", "--id", "e", "--input", r#"{"employee":"claimant","purpose":"travel","cents":900}"#]).await.exits(0);
        run("", &["wait", "e"]).await.exits(3);

        let mine = async |token| run(token, &["approvals", "--mine", "--json"]).await.exits(0).lines();
        assert!(mine(&controller).await.is_empty());
        let asked = mine(&manager).await.remove(0);
        assert_eq!(asked["title"], "claimant claims for travel");
        assert!(asked["expires_at"].is_string());
        let id = asked["id"].as_str().unwrap();
        run("", &["decide", id, "approve", "--as", "lead"]).await.refuses(1, "lead has no token");
        run("wp_wrong", &["decide", id, "approve"]).await.refuses(1, "the token is not accepted");
        let cut = r#"{"employee":"claimant","purpose":"travel","cents":600}"#;
        let next = run(&manager, &["decide", id, "modify", "--input", cut, "--json"]).await.exits(0).json()["open"].clone();

        assert_contains(run(&controller, &["approvals", "--mine"]).await.stdout, "2 approvals from controller, treasurer, accountant");
        for token in [&controller, &treasurer] {
            run(token, &["decide", next.as_str().unwrap(), "approve"]).await.exits(0);
        }
        assert_eq!(run("", &["wait", "e", "--json"]).await.exits(0).json()["output"]["paid"]["cents"], 600);
        run("", &["verify"]).await.exits(0);
    }
}
