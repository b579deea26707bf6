// Drives one thread with the official AG-UI client. Each line in is a run, and each line out is what came of it.
const readline = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");
const { EventSchemas } = require("@ag-ui/core/schemas");

const agent = new HttpAgent({ url: "" });
let complaints = [];
console.warn = (...words) => complaints.push(words.join(" "));
console.error = console.warn;

async function run({ url, token, add = [], leaveAt, ...parameters }) {
  Object.assign(agent, { url, headers: { authorization: `Bearer ${token}` } });
  agent.addMessages(add);
  const events = [];
  complaints = [];
  const onEvent = ({ event }) => {
    events.push(event);
    const checked = EventSchemas.safeParse(event);
    if (!checked.success) complaints.push(checked.error.message);
    if (leaveAt && event.delta === leaveAt) agent.abortRun();
  };
  await agent.runAgent(parameters, { onEvent }).catch((error) => complaints.push(error.message));
  return { events, complaints, messages: agent.messages, state: agent.state };
}

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    console.log(JSON.stringify(await run(JSON.parse(line))));
  }
})();
