//! An order as a saga. Stock is taken in a transaction, the card is charged, and each parcel ships
//! as a child run. If a parcel cannot, the charge is refunded and the stock put back.
//!
//! It needs Postgres, with the application's own table in the same database:
//!
//! ```sh
//! psql "$WAYPOST_DB" -c "create table stock (item text primary key, count bigint); insert into stock values ('lamp', 9), ('piano', 1)"
//! cargo run --example order -- worker &
//! cargo run --example order -- start order --id 1 --input '{"items": ["lamp", "lamp"], "cents": 8000}'
//! cargo run --example order -- start order --id 2 --input '{"items": ["piano"], "cents": 900000}'
//! ```

use std::process::ExitCode;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use waypost::{Error, Registry, Result, Run, Step, Tx, Undo, Workflow};

const SHIP: Workflow<String, String> = Workflow::new("ship");

#[derive(Serialize, Deserialize)]
struct Order {
    items: Vec<String>,
    cents: u64,
}

async fn order(run: &Run, order: Order) -> Result<Vec<String>> {
    run.transaction("take_stock", &order.items, take_stock)
        .compensate(Undo::transaction(return_stock))
        .await?;
    run.step("charge", &order.cents, charge).idempotent().compensate(Undo::with(refund).idempotent()).await?;
    run.publish("shipping").await;
    let parcels = stream::iter(order.items).map(|item| run.child(SHIP, &item));
    Ok(parcels.buffered(4).try_collect().await?)
}

async fn ship(run: &Run, item: String) -> Result<String> {
    Ok(run.step("book_carrier", &item, book_carrier).idempotent().await?)
}

async fn take_stock(_: Step, mut tx: Tx<PgConnection>, items: Vec<String>) -> Result<()> {
    for item in items {
        let take =
            sqlx::query("update stock set count = count - 1 where item = $1 and count > 0").bind(&item);
        if take.execute(&mut *tx).await?.rows_affected() == 0 {
            return Err(Error::fatal(format!("{item} is out of stock")));
        }
    }
    Ok(())
}

async fn return_stock(_: Step, mut tx: Tx<PgConnection>, items: Vec<String>, (): ()) -> Result<()> {
    for item in items {
        sqlx::query("update stock set count = count + 1 where item = $1")
            .bind(item)
            .execute(&mut *tx)
            .await?;
    }
    Ok(())
}

async fn charge(step: Step, cents: u64) -> Result<String> {
    println!("charging {cents} cents");
    Ok(step.idempotency_key().into())
}

async fn refund(_: Step, cents: u64, charge: String) -> Result<()> {
    println!("refunding {cents} cents of charge {charge}");
    Ok(())
}

async fn book_carrier(step: Step, item: String) -> Result<String> {
    if item == "piano" {
        Err(Error::fatal("no carrier takes a piano"))
    } else {
        Ok(format!("parcel {}", step.idempotency_key()))
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    waypost::cli(Registry::new(()).workflow("order", order).workflow(SHIP, ship)).await
}
