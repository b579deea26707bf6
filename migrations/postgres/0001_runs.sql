-- Times are milliseconds since the Unix epoch. There are no foreign keys: each would cost a lookup
-- and a lock for every row written.

create table worker (
    id        bigint primary key,
    lease_ms  bigint not null,
    expires   bigint not null,
    build     text   not null,
    workflows text[] not null
) with (fillfactor = 20);

-- The leases that may write in the server's present life, and the sessions that hold their locks.
-- Being unlogged, it is empty after a crash and on a replica.
create unlogged table presence (
    worker   bigint primary key,
    life     bigint not null,
    since    bigint not null,
    backend  integer,
    -- Since when nobody has held its lock, and when it last came back by another session.
    missing  bigint,
    rejoined bigint
);

-- Where the database was when a worker last looked. Loading a dump gives the row another xmin.
create table lineage (
    written     bigint  not null,
    home        oid     not null,
    timeline    bigint  not null,
    synchronous boolean not null
);

-- A row changes when its run's status does, not with each step.
create table run (
    key      bigint generated always as identity primary key,
    created  bigint  not null,
    updated  bigint  not null,
    tail     bigint  not null,
    inbox    bigint  not null default 0,
    owner    bigint,
    due      bigint,
    strikes  integer not null default 0,
    urgent   boolean not null default false,
    id       text collate "C" not null unique,
    workflow text collate "C" not null,
    status   text collate "C" not null,
    reason   text collate "C",
    obstacle text collate "C",
    signals  text,
    removed  text,
    -- Where it waits, if in a queue. `fresh` is set while it is in line: 1 if no worker has had it yet.
    queue    text collate "C",
    lane     text collate "C",
    priority bigint,
    fresh    bigint,
    -- The commit with its published state, the one at which it last started over, and its messages by then.
    published  bigint,
    base       bigint,
    base_inbox bigint
) with (autovacuum_vacuum_scale_factor = 0.02);

-- Partial, so that workers' queries touch open runs alone, however much history there is.
create index run_due on run (workflow, strikes, due) where due is not null and queue is null;
create index run_later on run (queue, due) where due is not null and queue is not null and fresh is null;
create index run_line on run (queue, priority, lane, fresh, due) where due is not null and fresh is not null;
create index run_holding on run (queue, lane) where owner is not null and queue is not null;
create index run_owner on run (owner) where owner is not null;
create index run_obstacle on run (workflow, obstacle) where obstacle is not null;
create index run_urgent on run (key) where urgent;
create index run_status on run (status, key) where status not in ('running', 'completed');
create index run_reason on run (reason, key) where reason is not null;
create index run_attention on run (key)
where reason in ('retries_exhausted', 'recovery_requires_hitl', 'diverged', 'quarantined');
create index run_workflow on run (workflow, key);

-- The version of each queue, and the last tick of each schedule.
create table counter (
    name  text collate "C" primary key,
    value bigint not null
) with (fillfactor = 20);

-- How many runs of a queue with a rate began, and when, for as long as that counts.
create table admission (
    queue text collate "C" not null,
    at    bigint not null,
    lane  text collate "C" not null,
    runs  bigint not null
);

create index admission_at on admission (queue, at);

-- Words to find runs by, such as who started them.
create table tag (
    run bigint not null,
    tag text collate "C" not null,
    primary key (tag, run)
);

create index tag_run on tag (run);

-- One row holds the events of a run that were committed together.
create table log (
    run      bigint not null,
    seq      bigint not null,
    hash     bytea  not null,
    headers  bytea  not null,
    payloads bytea  not null,
    primary key (run, seq)
);

-- What steps report while they run. It is no part of the log.
create table progress (
    run    bigint not null,
    seq    bigint not null,
    number bigint not null,
    data   bytea  not null,
    primary key (run, seq, number)
);

create table inbox (
    run           bigint not null,
    number        bigint not null,
    sent          bigint not null,
    id            text collate "C" not null,
    header        bytea  not null,
    payload       bytea,
    -- A decision is spelled out, for the view.
    request       text collate "C",
    decision      text,
    actor         text,
    authenticated boolean,
    primary key (run, number),
    unique (run, id)
);

create table request (
    position bigint generated always as identity primary key,
    run      bigint  not null,
    created  bigint  not null,
    expires  bigint,
    open     boolean not null default true,
    id       text collate "C" not null unique,
    action   text    not null,
    standing text    not null,
    payload  bytea   not null
);

create index request_open on request (position) where open;
create index request_run on request (run, open, position);

-- Whom each open request is put to, so that one person's page is a few index ranges.
create table audience (
    position bigint not null,
    since    bigint not null,
    expires  bigint,
    who      text collate "C" not null,
    barred   text collate "C" not null,
    primary key (who, position)
);

create index audience_position on audience (position);

create table admin_log (
    seq      bigint primary key,
    hash     bytea  not null,
    headers  bytea  not null,
    payloads bytea  not null
);

create table session (
    hash    bytea primary key,
    expires bigint not null,
    holder  text   not null
);

create table subscriber (
    name    text collate "C" primary key,
    expires bigint not null
);

-- A notice is written once for each subscriber, and deleted when it has been delivered.
create table notice (
    position   bigint generated always as identity primary key,
    created    bigint not null,
    due        bigint not null,
    attempts   bigint not null default 0,
    subscriber text collate "C" not null,
    body       text   not null
);

create index notice_due on notice (subscriber, due, position);

-- It has its one row once sealing has begun: the size of the Merkle log, and the latest checkpoint.
create table sealing (
    one  boolean primary key default true check (one),
    size bigint not null,
    note text
) with (fillfactor = 20);

-- The runs that have had commits since they were sealed, a row for each group of commits.
create table unsealed (
    position bigint generated always as identity primary key,
    created  bigint   not null,
    runs     bigint[] not null
);

create table leaf (
    position bigint primary key,
    run      bigint not null,
    entry    bytea  not null,
    hashes   bytea  not null
);

create index leaf_run on leaf (run, position);

-- While it has any row, payloads must be encrypted.
create table data_key (
    number  bigint primary key,
    wrapped bytea not null
);

-- The default compression would take most of a large payload's commit.
do $$
begin
    alter table log alter payloads set compression lz4;
    alter table inbox alter payload set compression lz4;
    alter table request alter payload set compression lz4;
    alter table progress alter data set compression lz4;
exception when feature_not_supported then
    raise notice 'this server was built without lz4, so large payloads will be slower to store';
end $$;

create function refuse_edit() returns trigger language plpgsql as $$
begin
    raise exception 'the % table is append-only', tg_table_name;
end $$;

create function refuse_edit_unless_removing() returns trigger language plpgsql set search_path from current as $$
begin
    if not exists (select from run where key = old.run and removed is not null) then
        raise exception 'the % table is append-only', tg_table_name;
    end if;
    return coalesce(new, old);
end $$;

create trigger append_only before update or delete on log for each row execute function refuse_edit_unless_removing();
create trigger append_only before update or delete on inbox for each row execute function refuse_edit_unless_removing();
create trigger kept before truncate on log execute function refuse_edit();
create trigger kept before truncate on inbox execute function refuse_edit();
create trigger append_only before update or delete or truncate on leaf execute function refuse_edit();
create trigger append_only before update or delete or truncate on admin_log execute function refuse_edit();

create view runs as
select id, workflow, status, reason,
       to_timestamp(created / 1000.0) as created, to_timestamp(updated / 1000.0) as updated, removed
from run;

create view decisions as
select run.id as run, inbox.request, request.action, inbox.decision, inbox.actor, inbox.authenticated,
       to_timestamp(inbox.sent / 1000.0) as decided
from inbox join run on run.key = inbox.run join request on request.id = inbox.request;

create function now_ms() returns bigint language sql as $$
    select floor(date_part('epoch', clock_timestamp()) * 1000)::bigint
$$;

-- An application may run its own database without durable commits. Ours are durable regardless.
create function be_durable() returns text language sql as $$
    select case current_setting('synchronous_commit') when 'off' then set_config('synchronous_commit', 'on', true) end
$$;

-- It changes when the server restarts, and when the table is made anew from a dump.
create function life_of(home oid) returns bigint language sql stable as $$
    select (date_part('epoch', pg_postmaster_start_time()) * 1000)::bigint + (home::bigint << 30)
$$;

create view vouched as select * from presence where life = life_of(tableoid);

-- Each operation is one function, and so one statement: a frozen client can hold no lock.

-- The lock keeps the lease from being deleted, and so its runs from moving, until the commit.
create function fence(lease bigint) returns void language plpgsql as $$
declare
    is_vouched boolean;
begin
    select exists (select from vouched where worker = lease) into is_vouched from worker where id = lease for key share;
    if not found then
        raise exception 'the lease is gone' using errcode = 'WP001';
    elsif not is_vouched then
        raise exception 'it has restarted, and the worker has yet to find its last commits' using errcode = 'WP002';
    end if;
end $$;

-- With a payload it opens a request; without, it updates one that is still open.
create function list_request(run_key bigint, moment bigint, listing jsonb, request_payload bytea)
returns void language plpgsql as $$
declare
    place bigint;
    until bigint := listing ->> 'expires';
begin
    if request_payload is not null then
        insert into request (run, created, expires, id, action, standing, payload)
        values (run_key, moment, until, listing ->> 'id', listing ->> 'action', listing ->> 'standing', request_payload)
        returning position into place;
    else
        update request set standing = listing ->> 'standing' where id = listing ->> 'id' and open is not false
        returning position into place;
        delete from audience where position = place;
    end if;
    insert into audience
    select place, since::bigint, until, who, listing ->> 'barred' from jsonb_each_text(listing -> 'audience') a (who, since)
    where place is not null;
end $$;

create function close_requests(ids text[]) returns void language plpgsql as $$
declare
    places bigint[];
begin
    with closed as (update request set open = false where id = any (ids) and open is not false returning position)
    select array_agg(position) into places from closed;
    delete from audience where position = any (places);
end $$;

-- The first five arrays have an element for each write; `keys` is 0 for a new run. The others refer
-- to writes by position, and are null if empty.
-- `keys` comes back with new runs filled in and refused writes set to 0.
create function append(
    lease bigint, inout keys bigint[], seqs bigint[], hashes bytea[], all_headers bytea[], all_payloads bytea[],
    new_at integer[], new_id text[], new_workflow text[],
    new_status text[], new_reason text[], new_due bigint[], new_obstacle text[], new_signals text[],
    changed_at integer[], changed_inbox bigint[],
    changed_status text[], changed_reason text[], changed_due bigint[], changed_obstacle text[], changed_signals text[],
    listed_at integer[], listings text[], listed_payload bytea[], closed_at integer[], closed_id text[],
    tagged_at integer[], tags text[], noticed_at integer[], notices text[],
    new_queue text[], new_lane text[], new_priority bigint[], marked_at integer[], marked_published boolean[], marked_inbox bigint[],
    out urgent_keys bigint[], out urgent_inboxes bigint[], out admin_seq bigint
) language plpgsql as $$
declare
    moment  bigint := now_ms();
    born    record;
    changed integer[];
    place   integer;
    sealed  boolean;
    locked  boolean;
    pressed boolean;
    -- An assignment, unlike `perform`, starts no executor.
    durable text := be_durable();
begin
    if lease is not null then
        perform fence(lease);
    end if;

    if new_at is not null then
        -- In the order of ids, so that two groups which share some cannot deadlock.
        for born in
            insert into run (id, workflow, status, reason, obstacle, signals, due, owner, tail, created, updated, queue, lane, priority, fresh)
            select n.id, n.workflow, n.status, n.reason, n.obstacle, n.signals,
                   coalesce(n.due, case n.status when 'queued' then moment end),
                   case n.status when 'running' then lease end, 1, moment, moment,
                   n.queue, n.lane, n.priority, case when n.queue is not null and n.due is null then 1 end
            from unnest(new_at, new_id, new_workflow, new_status, new_reason, new_due, new_obstacle, new_signals, new_queue, new_lane, new_priority)
                 n (at, id, workflow, status, reason, due, obstacle, signals, queue, lane, priority)
            order by n.id collate "C", n.at
            on conflict (id) do nothing
            returning key, id
        loop
            keys[new_at[array_position(new_id, born.id)]] := born.key;
        end loop;
    end if;

    if changed_at is not null then
        with updated as (
            update run
            set status = case c.status when 'running' then run.status else c.status end,
                owner = case c.status when 'running' then lease end,
                urgent = run.urgent and c.status = 'running',
                due = coalesce(c.due, case c.status when 'queued' then moment end),
                signals = coalesce(c.signals, run.signals),
                reason = c.reason, obstacle = c.obstacle, strikes = 0, tail = seqs[c.at], updated = moment
            from unnest(changed_at, changed_status, changed_reason, changed_due, changed_obstacle, changed_signals, changed_inbox)
                 c (at, status, reason, due, obstacle, signals, inbox)
            where run.key = keys[c.at] and run.owner is not distinct from lease
              and coalesce(run.inbox = c.inbox, not run.urgent or c.status = 'running')
            returning c.at
        )
        select coalesce(array_agg(at), '{}') into changed from updated;
        if cardinality(changed) < cardinality(changed_at) then
            foreach place in array changed_at loop
                if place <> all (changed) then
                    keys[place] := 0;
                end if;
            end loop;
        end if;
    end if;

    insert into log (run, seq, hash, headers, payloads)
    select * from unnest(keys, seqs, hashes, all_headers, all_payloads) w (run) where w.run <> 0;

    if marked_at is not null then
        update run
        set published = case when m.published then seqs[m.at] else run.published end,
            base = case when m.inbox is null then base else seqs[m.at] end, base_inbox = coalesce(m.inbox, base_inbox)
        from unnest(marked_at, marked_published, marked_inbox) m (at, published, inbox) where run.key = keys[m.at];
    end if;
    if listed_at is not null then
        perform list_request(keys[l.at], moment, l.listing::jsonb, l.payload)
        from unnest(listed_at, listings, listed_payload) l (at, listing, payload) where keys[l.at] <> 0;
    end if;
    if closed_at is not null then
        perform close_requests(array(select c.id from unnest(closed_at, closed_id) c (at, id) where keys[c.at] <> 0));
    end if;

    if tagged_at is not null then
        insert into tag select keys[t.at], t.tag from unnest(tagged_at, tags) t (at, tag) where keys[t.at] <> 0
        on conflict do nothing;
    end if;
    if noticed_at is not null then
        insert into notice (created, due, subscriber, body)
        select moment, moment, s.name, n.body from unnest(noticed_at, notices) n (at, body), subscriber s
        where keys[n.at] <> 0 and s.expires > moment;
    end if;

    -- An aggregate takes longer to set up than all of these take to run.
    select exists (select from run where urgent and (owner = lease) is true), exists (select from sealing),
           exists (select from data_key), coalesce((select seq from admin_log order by seq desc limit 1), 0)
    into pressed, sealed, locked, admin_seq;
    if pressed then
        select array_agg(key), array_agg(inbox) into urgent_keys, urgent_inboxes from run where urgent and (owner = lease) is true;
    end if;
    if locked and substr(all_payloads[1], 1, 16) <> '\xffffffffffffffffffffffffffffffff' then
        raise exception 'the payloads must be encrypted';
    end if;
    if sealed then
        insert into unsealed (created, runs) values (moment, keys);
    end if;
end $$;

-- It takes the runs behind an obstacle if one is given, and otherwise those that are due.
create function claim(lease bigint, workflows text[], strike_counts integer[], behind text, most bigint)
returns setof text language plpgsql as $$
declare
    moment bigint := now_ms();
    chosen bigint[];
begin
    if behind is not null then
        chosen := array(
            select key from run where workflow = any (workflows) and obstacle = behind and queue is null
            limit most for no key update skip locked
        );
    else
        chosen := array(
            select found.key
            from unnest(workflows) w (workflow), unnest(strike_counts) s (strikes), lateral (
                select key, due from run
                where run.workflow = w.workflow and run.strikes = s.strikes and due <= moment and queue is null
                order by due limit most for no key update skip locked
            ) found
            order by found.due, found.key limit most
        );
    end if;
    -- An idle poll locks nothing, and so writes nothing.
    if chosen <> '{}' then
        perform be_durable(), fence(lease);
        return query
            update run
            set owner = lease, due = null, obstacle = null, reason = null, updated = moment,
                status = case status when 'cancelling' then status else 'running' end
            where key = any (chosen) returning id;
    end if;
end $$;

-- One probe for each distinct obstacle, however many runs are behind it.
create function obstacles(workflows text[]) returns setof text language plpgsql as $$
begin
    return query
    with recursive seen (workflow, obstacle) as (
        select w, '' collate "C" from unnest(workflows) w
        union all
        select seen.workflow, (select min(obstacle) from run where run.workflow = seen.workflow and run.obstacle > seen.obstacle)
        from seen where seen.obstacle is not null
    )
    select distinct seen.obstacle from seen where seen.obstacle <> '';
end $$;

create function owned(lease bigint) returns table (id text, inbox bigint) language plpgsql as $$
begin
    return query select run.id, run.inbox from run where owner = lease;
end $$;

create function set_aside(lease bigint, run_key bigint, until bigint) returns void language plpgsql as $$
begin
    perform fence(lease);
    update run set owner = null, urgent = false, due = until, status = 'interrupted', reason = 'quarantined', updated = now_ms()
    where key = run_key and (owner = lease) is true;
end $$;

-- For each run its own row, then its commits (with a hash) and its messages (with a header alone).
create function load(ids text[], mark text, lowest bigint, highest bigint, skipped bigint, last bigint)
returns table (
    key bigint, number bigint, id text, moment bigint, hash bytea, headers bytea, payloads bytea,
    workflow text, status text, reason text, owner bigint, due bigint, inbox bigint, strikes bigint,
    tail bigint, created bigint, updated bigint, signals text, removed text
) language plpgsql as $$
declare
    -- Read before the snapshot is taken, which then has all that was committed by this time.
    as_of bigint := now_ms();
begin
    return query
    select r.key, part.*
    from unnest(ids) wanted (id) join run r on r.id = wanted.id, lateral (
        select 0::bigint, r.id, as_of, null::bytea, null::bytea, null::bytea,
               r.workflow, r.status, r.reason, r.owner, r.due, r.inbox, r.strikes::bigint, r.tail, r.created, r.updated, r.signals, r.removed
        union all
        select l.seq, null, null, l.hash, l.headers, l.payloads, null, null, null, null, null, null, null, null, null, null, null, null
        from log l
        where (mark <> 'ending' or r.status in ('completed', 'failed', 'cancelled'))
          and l.run = r.key and l.seq between case
              when mark = 'ending' then r.tail
              when mark = 'published' then r.published
              when mark = 'current' then coalesce(r.base, 1)
              when last is null then lowest
              else coalesce((select e.seq from log e where e.run = r.key and e.seq <= highest order by e.seq desc limit 1 offset last - 1), lowest)
          end and case mark when 'published' then r.published else highest end
        union all
        select l.seq, null, null, l.hash, l.headers, l.payloads, null, null, null, null, null, null, null, null, null, null, null, null
        from log l
        where mark = 'current' and r.base > 1 and l.run = r.key and l.seq = 1
        union all
        select m.number, m.id, m.sent, null, m.header, m.payload, null, null, null, null, null, null, null, null, null, null, null, null
        from inbox m
        where r.inbox > skipped and m.run = r.key and m.number > greatest(skipped, case mark when 'current' then r.base_inbox end)
    ) part;
end $$;

create function emit(runs bigint[], seqs bigint[], numbers bigint[], chunks bytea[]) returns void language plpgsql as $$
begin
    perform set_config('synchronous_commit', 'off', true);
    insert into progress select * from unnest(runs, seqs, numbers, chunks) c (run)
    where exists (select from run where key = c.run and removed is null)
    on conflict do nothing;
end $$;

-- For each place, its run's status, then its commits (with a hash) and its chunks (with a seq).
create function tails(ids text[], seqs bigint[], numbers bigint[], most_rows bigint, most_bytes bigint)
returns table (place bigint, status text, seq bigint, number bigint, hash bytea, headers bytea, payloads bytea)
language plpgsql as $$
begin
    return query
    select w.at - 1, part.*
    from unnest(ids, seqs, numbers) with ordinality w (id, seq, number, at) join run r on r.id = w.id, lateral (
        select r.status, null::bigint, null::bigint, null::bytea, null::bytea, null::bytea
        union all
        select null, case when t.hash is null then t.seq end, case when t.hash is null then t.number else t.seq end,
               t.hash, t.headers, t.payloads
        from (
            select u.*, sum(length(u.payloads)) over (order by u.seq, u.number) - length(u.payloads) as bytes_before
            from (
                (select l.seq, 0::bigint as number, l.hash, l.headers, l.payloads from log l
                 where l.run = r.key and l.seq > w.seq order by l.seq limit most_rows)
                union all
                (select p.seq, p.number, null, null, p.data from progress p
                 where p.run = r.key and p.seq >= w.seq and (p.seq, p.number) > (w.seq, w.number)
                 order by p.seq, p.number limit most_rows)
            ) u
            order by u.seq, u.number limit most_rows
        ) t
        where t.bytes_before < most_bytes
    ) part;
end $$;

create function send(
    run_id text, expected bigint, deadline bigint, after_end boolean, is_urgent boolean, new_status text, new_reason text,
    message_id text, message_header bytea, message_payload bytea,
    request_id text, verdict text, actor_name text, actor_authenticated boolean,
    listings text[], listed_payload bytea[], closed_id text[], signal_name text,
    out answer text, out header bytea, out payload bytea
) language plpgsql as $$
declare
    target run;
    ended  boolean;
    moment bigint;
begin
    -- Parking and finishing compare the counter under this same lock, so neither misses a message.
    select * into target from run where id = run_id for no key update;
    if not found then
        answer := 'no_run';
        return;
    end if;
    moment := now_ms();
    ended := target.status in ('completed', 'failed', 'cancelled');
    select m.header, m.payload into header, payload from inbox m where m.run = target.key and m.id = message_id;
    answer := case
        when found then 'duplicate'
        when ended and (not after_end or target.removed is not null) then 'ended'
        when signal_name <> all (string_to_array(target.signals, E'\n')) and signal_name is not null then 'unwanted'
        when expected <> target.inbox or moment >= deadline then 'stale'
        when target.owner is null then 'unheld'
        else 'held'
    end;
    if answer not in ('held', 'unheld') then
        return;
    end if;

    if substr(message_payload, 1, 1) <> '\xff' and exists (select from data_key) then
        raise exception 'the payloads must be encrypted';
    end if;
    perform be_durable();
    insert into inbox values (
        target.key, target.inbox + 1, moment, message_id, message_header, message_payload,
        request_id, verdict, actor_name, actor_authenticated
    );
    if ended then
        update run set inbox = inbox + 1 where key = target.key;
    elsif answer = 'held' then
        update run
        set inbox = inbox + 1, urgent = urgent or is_urgent, status = case new_status when 'cancelling' then new_status else status end
        where key = target.key;
    else
        if new_status is null and (target.status = 'cancelling' or target.reason = 'paused') then
            new_status := target.status;
            new_reason := target.reason;
        end if;
        update run
        set inbox = inbox + 1, status = coalesce(new_status, 'queued'), reason = new_reason, due = least(due, moment), updated = moment
        where key = target.key;
    end if;
    if listings <> '{}' then
        perform list_request(target.key, moment, l.listing::jsonb, l.payload) from unnest(listings, listed_payload) l (listing, payload);
    end if;
    if closed_id <> '{}' then
        perform close_requests(closed_id);
    end if;
end $$;

-- After a restart or a failover nobody has been able to renew, so each lease of an earlier life gets
-- its length again, from when the first worker came back.
create function end_leases(reachable_from bigint, reachable_to bigint) returns void language plpgsql as $$
begin
    delete from worker where id in (
        select id from worker w
        where expires < least(reachable_to, now_ms()) and lease_ms <= reachable_to - reachable_from
          and exists (select from vouched v where v.worker = w.id or v.since < reachable_to - w.lease_ms)
        for update skip locked
    );
    delete from presence where worker in (
        select worker from presence where not exists (select from worker where id = presence.worker) for update skip locked
    );
    -- A failover that lost nothing, or a change of replicas, needs nobody's word.
    if exists (select from lineage where (timeline, synchronous) <> (current_timeline(), is_synchronous())) then
        perform settle() from life() where restored is null and not promoted;
    end if;
end $$;

-- A worker's session holds a lock, which goes when its process does. This returns how many leases
-- it ended for that, or null if the caller's own cannot write.
create function watch(lease bigint, grace bigint) returns bigint language plpgsql as $$
declare
    own    presence;
    moment bigint := now_ms();
    ended  bigint := 0;
begin
    select * into own from vouched where worker = lease and exists (select from worker where id = lease);
    if not found then
        return null;
    end if;
    -- Behind a pooler another session may have the lock. Each call is a sign of life all the same.
    if (case when own.backend = pg_backend_pid() then false else pg_try_advisory_lock(lease) end) then
        update presence
        set backend = pg_backend_pid(), missing = null, rejoined = case when backend is not null then moment end
        where worker = lease;
    elsif own.missing is not null then
        update presence set missing = null where worker = lease;
    end if;
    update presence set missing = moment where worker in (
        select worker from vouched
        where missing is null and worker <> lease and backend <> pg_backend_pid() and pg_try_advisory_xact_lock_shared(worker)
        for update skip locked
    );
    if exists (select from vouched where missing < moment - grace) then
        -- Whatever has just dropped a live worker's connection may have dropped the others' too.
        delete from worker where id in (
            select id from worker w
            where id in (select v.worker from vouched v where missing < moment - grace)
              and not exists (select from vouched where rejoined > moment - w.lease_ms)
            for update skip locked
        );
        get diagnostics ended = row_count;
    end if;
    return ended;
end $$;

-- With no life given, it is the present one.
create function vouch(lease bigint, examined bigint) returns void language plpgsql as $$
begin
    insert into presence (worker, life, since) values (lease, coalesce(examined, life_of('presence'::regclass)), now_ms())
    on conflict (worker) do update set life = excluded.life, since = excluded.since, backend = null, missing = null
    where presence.life <> excluded.life;
end $$;

-- It grows with each promotion and each recovery from an archive. Some hosted forks have none.
create function current_timeline() returns bigint language plpgsql as $$
begin
    return ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::bigint;
exception when others then
    return 0;
end $$;

create function is_synchronous() returns boolean language sql as $$
    select current_setting('synchronous_standby_names') <> '' and current_setting('synchronous_commit') <> 'local'
$$;

create function life(out id bigint, out restored text, out promoted boolean, out vouched bigint[], out silent bigint[])
language plpgsql as $$
begin
    select life_of('presence'::regclass),
           case
               when xmin::text::bigint <> written or home <> tableoid then 'it was loaded from a dump'
               when current_timeline() > timeline and exists (
                   select from pg_settings where setting <> '' and name in (
                       'recovery_target', 'recovery_target_lsn', 'recovery_target_name', 'recovery_target_time', 'recovery_target_xid'
                   )
               ) then 'it was recovered to a point in time'
           end,
           current_timeline() > timeline and not synchronous
    into id, restored, promoted from lineage;
    vouched := array(select v.worker from vouched v);
    silent := array(select w.id from worker w where w.id <> all (vouched));
end $$;

create function settle() returns void language plpgsql as $$
begin
    update lineage
    set written = txid_current() % (1::bigint << 32), home = tableoid, timeline = current_timeline(), synchronous = is_synchronous();
end $$;

insert into lineage values (0, 0, 0, false);
select settle();

-- Called after `end_leases` has committed, so that it sees every claim made under those leases.
create function free_runs(most_strikes integer) returns bigint language plpgsql as $$
declare
    gone  bigint[];
    freed bigint;
begin
    gone := array(
        with recursive owners (id) as (
            select min(owner) from run
            union all
            select (select min(owner) from run where owner > owners.id) from owners where owners.id is not null
        )
        select id from owners where id is not null and not exists (select from worker where worker.id = owners.id)
    );
    if gone = '{}' then
        return 0;
    end if;
    update run
    set owner = null, urgent = false, due = now_ms(), strikes = least(strikes + 1, most_strikes), updated = now_ms(),
        status = case status when 'cancelling' then status else 'queued' end
    where key = any (array(select key from run where owner = any (gone) for no key update skip locked));
    get diagnostics freed = row_count;
    return freed;
exception when lock_not_available then
    return 0;
end $$;

-- The lock waits for each append that has already found sealing off. Later ones queue their own runs.
create function begin_sealing() returns void language plpgsql security definer set lock_timeout = '2s' as $$
begin
    lock table log in share mode;
    insert into sealing (size) values (0) on conflict do nothing;
    if found then
        insert into unsealed (created, runs)
        select now_ms(), array(select generate_series(first, first + 31)) from generate_series(1, (select max(key) from run), 32) first;
    end if;
end $$;

-- These tables go from empty to huge between two runs of ANALYZE, and a plan made for the empty
-- table would be kept. So the functions carry their own settings, which leave the session's alone.
do $$
declare
    name text;
begin
    -- A lease is renewed on the connection that reaps, so a lock on `run` must not hold that up.
    alter function free_runs set lock_timeout = '100ms';
    -- A function's rows are gathered before they are sent, and a long run's would go by way of the disk.
    alter function load set work_mem = '32MB';
    foreach name in array array['append', 'claim', 'obstacles', 'owned', 'set_aside', 'load', 'emit', 'tails', 'send', 'end_leases', 'watch', 'vouch', 'life', 'settle', 'free_runs', 'begin_sealing'] loop
        execute format(
            'alter function %I set search_path from current set plan_cache_mode = force_generic_plan set jit = off '
            'set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off set enable_mergejoin = off',
            name
        );
    end loop;
end $$;
