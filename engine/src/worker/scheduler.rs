//! Starting the runs of schedules, with no leader.
//!
//! A worker first moves the schedule's last tick on, which one alone can do, and then starts that
//! tick's run. Whoever finds a last tick with no run starts it, so a crash in between loses nothing.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{StreamExt, stream};

use super::Birth;
use super::seats::Workshop;
use crate::queueing::{Calendar, LastRun, Verdict};
use crate::store::{Loaded, Part, Queues};
use crate::{ClientError, ScheduleInfo, Timestamp};

const AT_ONCE: usize = 4;
/// One that has far to catch up lets the others have their turn.
const TICKS_PER_TURN: usize = 100;

/// For each schedule as it was declared at some time, when it next needs a look.
pub(super) type Alarms = HashMap<(Arc<str>, Timestamp), Timestamp>;

pub(super) async fn tick(workshop: Arc<Workshop>, alarms: Alarms) -> Alarms {
    let (agenda, now, workshop, alarms) = (workshop.agenda(), workshop.tenure().now(), &*workshop, &alarms);
    let Some(queues) = workshop.store.queues() else { return Alarms::new() };
    let looks = agenda.schedules.iter().map(|schedule| async move {
        let name = (Arc::clone(&schedule.name), schedule.since);
        let alarm = match alarms.get(&name).filter(|alarm| **alarm > now) {
            Some(alarm) => Ok(*alarm),
            None => catch_up(workshop, queues, schedule).await,
        };
        (
            name,
            alarm
                .inspect_err(|error| tracing::warn!(schedule = %schedule.name, %error, "could not tick"))
                .unwrap_or(now),
        )
    });
    stream::iter(Vec::from_iter(looks)).buffer_unordered(AT_ONCE).collect().await
}

/// Returns when to look again.
async fn catch_up(
    workshop: &Workshop,
    queues: &dyn Queues,
    schedule: &ScheduleInfo,
) -> Result<Timestamp, ClientError> {
    let calendar = Calendar::of(&schedule.timetable)?;
    for _ in 0..TICKS_PER_TURN {
        let (done, mut last) = (queues.last_tick(&schedule.name).await?, None);
        // A tick that comes after a pause was acknowledged starts nothing.
        let now = workshop.tenure().now();
        workshop.read_admin_log(None).await?;
        if !workshop.agenda().schedules.contains(schedule) {
            break;
        }
        if let Some(tick) = done {
            let id = run_id(schedule, tick);
            match workshop.store.load(std::slice::from_ref(&id), Part::ROW).await?.pop() {
                Some(Loaded { row, .. }) => {
                    last = Some(LastRun {
                        created: row.created,
                        ended: row.status.is_final().then_some(row.updated),
                    })
                }
                None if tick <= schedule.since => {}
                None => {
                    let birth = birth(schedule, id, tick < workshop.agenda().rewound_at);
                    workshop.client.enqueue(workshop.client.first_write(&birth).await?).await?;
                    continue;
                }
            }
        }
        match calendar.judge(done.unwrap_or_default().max(schedule.since), last, now) {
            Some(Verdict::Start(tick)) => drop(queues.tick(&schedule.name, done, tick).await?),
            Some(Verdict::LookAgain(at)) => return Ok(at),
            None => return Ok(Timestamp(i64::MAX)),
        }
    }
    Ok(Timestamp(0))
}

fn run_id(schedule: &ScheduleInfo, tick: Timestamp) -> Arc<str> {
    format!("{}@{}", schedule.name, tick.to_string().replace(".000Z", "Z")).into()
}

fn birth(ScheduleInfo { timetable, input, by, .. }: &ScheduleInfo, id: Arc<str>, suspected: bool) -> Birth {
    let (workflow, terms) = (Arc::clone(&timetable.workflow), Some(Arc::new(timetable.terms.clone())));
    Birth { id, workflow, by: by.clone(), input: input.clone(), subject: None, trace: None, terms, suspected }
}
