-- The Postgres schema explains each table. Names have a prefix, since the file may be the application's.

create table waypost_worker (
    id        integer primary key,
    lease_ms  integer not null,
    expires   integer not null,
    build     text    not null,
    workflows text    not null
) strict;

create table waypost_run (
    key      integer primary key autoincrement,
    created  integer not null,
    updated  integer not null,
    tail     integer not null,
    inbox    integer not null default 0,
    owner    integer,
    due      integer,
    strikes  integer not null default 0,
    urgent   integer not null default false,
    id       text    not null unique,
    workflow text    not null,
    status   text    not null,
    reason   text,
    obstacle text,
    signals  text,
    removed  text,
    queue    text,
    lane     text,
    priority integer,
    fresh    integer,
    published  integer,
    base       integer,
    base_inbox integer
) strict;

create index waypost_run_due on waypost_run (workflow, strikes, due) where due is not null and queue is null;
create index waypost_run_later on waypost_run (queue, due) where due is not null and queue is not null and fresh is null;
create index waypost_run_line on waypost_run (queue, priority, lane, fresh, due) where due is not null and fresh is not null;
create index waypost_run_holding on waypost_run (queue, lane) where owner is not null and queue is not null;
create index waypost_run_owner on waypost_run (owner) where owner is not null;
create index waypost_run_obstacle on waypost_run (workflow, obstacle) where obstacle is not null;
create index waypost_run_urgent on waypost_run (urgent) where urgent;
create index waypost_run_status on waypost_run (status);
create index waypost_run_reason on waypost_run (reason) where reason is not null;
create index waypost_run_attention on waypost_run (key)
where reason in ('retries_exhausted', 'recovery_requires_hitl', 'diverged', 'quarantined');
create index waypost_run_workflow on waypost_run (workflow);

create table waypost_counter (
    name  text primary key,
    value integer not null
) strict, without rowid;

create table waypost_admission (
    queue text    not null,
    at    integer not null,
    lane  text    not null,
    runs  integer not null
) strict;

create index waypost_admission_at on waypost_admission (queue, at);

create table waypost_tag (
    run integer not null,
    tag text    not null,
    primary key (tag, run)
) strict, without rowid;

create index waypost_tag_run on waypost_tag (run);

create table waypost_log (
    run      integer not null,
    seq      integer not null,
    hash     blob    not null,
    headers  blob    not null,
    payloads blob    not null,
    primary key (run, seq)
) strict;

create table waypost_progress (
    run    integer not null,
    seq    integer not null,
    number integer not null,
    data   blob    not null,
    primary key (run, seq, number)
) strict;

create table waypost_inbox (
    run           integer not null,
    number        integer not null,
    sent          integer not null,
    id            text    not null,
    header        blob    not null,
    payload       blob,
    request       text,
    decision      text,
    actor         text,
    authenticated integer,
    primary key (run, number),
    unique (run, id)
) strict;

create table waypost_request (
    position integer primary key autoincrement,
    run      integer not null,
    created  integer not null,
    expires  integer,
    open     integer not null default true,
    id       text    not null unique,
    action   text    not null,
    standing text    not null,
    payload  blob    not null
) strict;

create index waypost_request_open on waypost_request (position) where open;
create index waypost_request_run on waypost_request (run, open);

create table waypost_audience (
    position integer not null,
    since    integer not null,
    expires  integer,
    who      text    not null,
    barred   text    not null,
    primary key (who, position)
) strict, without rowid;

create index waypost_audience_position on waypost_audience (position);

create table waypost_admin_log (
    seq      integer primary key,
    hash     blob    not null,
    headers  blob    not null,
    payloads blob    not null
) strict;

create table waypost_session (
    hash    blob primary key,
    expires integer not null,
    holder  text    not null
) strict;

create table waypost_subscriber (
    name    text primary key,
    expires integer not null
) strict;

create table waypost_notice (
    position   integer primary key autoincrement,
    created    integer not null,
    due        integer not null,
    attempts   integer not null default 0,
    subscriber text    not null,
    body       text    not null
) strict;

create index waypost_notice_due on waypost_notice (subscriber, due);

create table waypost_sealing (
    one  integer primary key default 1 check (one = 1),
    size integer not null,
    note text
) strict, without rowid;

-- A run has one row, which each commit moves to the end.
create table waypost_unsealed (
    position integer primary key autoincrement,
    created  integer not null,
    run      integer not null unique
) strict;

create table waypost_leaf (
    position integer primary key,
    run      integer not null,
    entry    blob    not null,
    hashes   blob    not null
) strict;

create index waypost_leaf_run on waypost_leaf (run);

create table waypost_data_key (
    number  integer primary key,
    wrapped blob not null
) strict;

create trigger waypost_log_unsealed after insert on waypost_log when exists (select 1 from waypost_sealing)
begin
    insert or replace into waypost_unsealed (created, run) values (cast(unixepoch('subsec') * 1000 as integer), new.run);
end;
create trigger waypost_log_encrypted before insert on waypost_log
when exists (select 1 from waypost_data_key) and substr(new.payloads, 1, 16) not in (x'ffffffffffffffffffffffffffffffff', zeroblob(16))
begin select raise(abort, 'the payloads must be encrypted'); end;
create trigger waypost_inbox_encrypted before insert on waypost_inbox
when exists (select 1 from waypost_data_key) and substr(new.payload, 1, 1) <> x'ff'
begin select raise(abort, 'the payloads must be encrypted'); end;
create trigger waypost_progress_removed before insert on waypost_progress
when exists (select 1 from waypost_run where key = new.run and removed is not null)
begin select raise(ignore); end;

create trigger waypost_leaf_no_update before update on waypost_leaf
begin select raise(abort, 'the leaf table is append-only'); end;
create trigger waypost_leaf_no_delete before delete on waypost_leaf
begin select raise(abort, 'the leaf table is append-only'); end;
create trigger waypost_admin_log_no_update before update on waypost_admin_log
begin select raise(abort, 'the admin_log table is append-only'); end;
create trigger waypost_admin_log_no_delete before delete on waypost_admin_log
begin select raise(abort, 'the admin_log table is append-only'); end;
create trigger waypost_log_no_update before update on waypost_log
when not exists (select 1 from waypost_run where key = old.run and removed is not null)
begin select raise(abort, 'the log table is append-only'); end;
create trigger waypost_log_no_delete before delete on waypost_log
when not exists (select 1 from waypost_run where key = old.run and removed is not null)
begin select raise(abort, 'the log table is append-only'); end;
create trigger waypost_inbox_no_update before update on waypost_inbox
when not exists (select 1 from waypost_run where key = old.run and removed is not null)
begin select raise(abort, 'the inbox table is append-only'); end;
create trigger waypost_inbox_no_delete before delete on waypost_inbox
when not exists (select 1 from waypost_run where key = old.run and removed is not null)
begin select raise(abort, 'the inbox table is append-only'); end;

create view waypost_runs as
select id, workflow, status, reason,
       strftime('%Y-%m-%dT%H:%M:%fZ', created / 1000.0, 'unixepoch') as created,
       strftime('%Y-%m-%dT%H:%M:%fZ', updated / 1000.0, 'unixepoch') as updated, removed
from waypost_run;

create view waypost_decisions as
select run.id as run, inbox.request, request.action, inbox.decision, inbox.actor, inbox.authenticated,
       strftime('%Y-%m-%dT%H:%M:%fZ', inbox.sent / 1000.0, 'unixepoch') as decided
from waypost_inbox inbox
join waypost_run run on run.key = inbox.run
join waypost_request request on request.id = inbox.request;
