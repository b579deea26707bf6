-- The least that Waypost needs. Run this as the schema's owner, after each `waypost migrate`. It expects three roles:
--   waypost_app      workers, servers and commands. It cannot alter a log, delete a run, or remove the triggers that guard them.
--   waypost_keeper   all of that, and `erase`, `prune`, `rebuild` and `key rotate`.
--   waypost_reports  the views, which hold no payloads.

grant usage on schema waypost to waypost_app, waypost_reports;

grant select on all tables in schema waypost to waypost_app;
grant insert on waypost.log, waypost.inbox, waypost.admin_log, waypost.progress, waypost.tag, waypost.leaf to waypost_app;
grant insert, update on waypost.run, waypost.request, waypost.counter to waypost_app;
grant insert, delete on waypost.audience, waypost.session, waypost.unsealed, waypost.admission to waypost_app;
grant insert, update, delete on waypost.worker, waypost.presence, waypost.subscriber, waypost.notice to waypost_app;
grant update on waypost.sealing, waypost.lineage, waypost.vouched to waypost_app;

grant waypost_app to waypost_keeper;
grant update, delete on waypost.log, waypost.inbox, waypost.request, waypost.progress, waypost.tag to waypost_keeper;
grant insert, update on waypost.data_key to waypost_keeper;

grant select on waypost.runs, waypost.decisions to waypost_reports;
