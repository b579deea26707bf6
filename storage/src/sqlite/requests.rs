//! Keeping the list of open requests.

use sqlx::SqliteConnection;
use waypost_engine::store::{Listing, RequestChanges};

use super::Statement;
use crate::sql::{Columns, Result, fault};

pub(super) async fn change(
    db: &mut SqliteConnection,
    run: i64,
    now: i64,
    changes: &RequestChanges,
) -> Result<()> {
    for (request, listing) in &changes.opened {
        let insert = sqlx::query(
            "insert into waypost_request (run, created, expires, id, action, standing, payload)
             values (?, ?, ?, ?, ?, ?, ?) returning position",
        );
        let insert = insert
            .bind(run)
            .bind(now)
            .bind(listing.expires.map(|expires| expires.0))
            .bind(request.id.to_string());
        relist(
            db,
            insert.bind(&request.action).bind(&listing.standing).bind(&request.payload),
            Some(listing),
        )
        .await?;
    }
    if let Some((id, listing)) = &changes.updated {
        let update =
            sqlx::query("update waypost_request set standing = ? where id = ? and open returning position");
        relist(db, update.bind(&listing.standing).bind(id.to_string()), Some(listing)).await?;
    }
    for id in &changes.closed {
        let update =
            sqlx::query("update waypost_request set open = false where id = ? and open returning position");
        relist(db, update.bind(id.to_string()), None).await?;
    }
    Ok(())
}

/// Replaces the audience of the request that `statement` writes, if it writes one.
async fn relist(db: &mut SqliteConnection, statement: Statement, listing: Option<&Listing>) -> Result<()> {
    let Some(row) = statement.fetch_all(&mut *db).await.map_err(fault)?.pop() else { return Ok(()) };
    let position: i64 = row.count("position")?;
    sqlx::query("delete from waypost_audience where position = ?")
        .bind(position)
        .execute(&mut *db)
        .await
        .map_err(fault)?;
    let Some(Listing { expires, audience, barred, .. }) = listing else { return Ok(()) };
    for (group, since) in audience {
        let insert =
            sqlx::query("insert into waypost_audience values (?, ?, ?, ?, ?)").bind(position).bind(since.0);
        insert
            .bind(expires.map(|expires| expires.0))
            .bind(group)
            .bind(barred)
            .execute(&mut *db)
            .await
            .map_err(fault)?;
    }
    Ok(())
}
