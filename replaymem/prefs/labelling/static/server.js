// Requests to the server, and the alert that says when one fails.

const RETRY_MILLISECONDS = 1500;
const STALE = 409;

export const sleep = () => new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));

// What every request says of the page. `onStale` is called once the study or question has changed.
export const session = { study: undefined, worker: null, isStale: false, onStale() {} };

export class Refusal extends Error {}

async function checked(response) {
  if (response.ok) return response;
  const { error } = await response.json();
  if (response.status === STALE && !session.isStale) {
    session.isStale = true;
    session.onStale();
  }
  throw new (response.status < 500 ? Refusal : Error)(error);
}

export async function call(route, body, headers = {}) {
  const { study, worker } = session;
  const response = await fetch(`api/${route}`, {
    signal: AbortSignal.timeout(15_000),
    headers: { "Content-Type": "application/json", ...headers },
    ...(body && { method: "POST", body: JSON.stringify({ study, worker, ...body }) }),
  });
  return (await checked(response)).json();
}

export async function fetchSheet(clip) {
  const response = await fetch(`sheets/${clip.id}?study=${session.study}&stamp=${clip.stamp}`, { signal: AbortSignal.timeout(60_000) });
  return (await checked(response)).blob();
}

// Each kind of request has a message of its own, so that none wipes out another's.
const warnings = new Map();

export function warn(failure, cause) {
  if (cause) warnings.set(failure, `${failure}: ${cause}`);
  else warnings.delete(failure);
  const alert = document.querySelector("#alert");
  alert.textContent = warnings.values().next().value ?? "";
  alert.hidden = !warnings.size;
}

export function clearWarnings() {
  warnings.clear();
  warn();
}

const explain = (error) =>
  error instanceof TypeError || error instanceof DOMException ? "the server does not answer" : error.message;

// Every request can be repeated safely, so this tries until it works, or gives null if refused.
export async function persist(failure, attempt) {
  for (;;) {
    try {
      const result = await attempt();
      warn(failure);
      return result;
    } catch (error) {
      const again = !(error instanceof Refusal);
      warn(failure, `${explain(error)}.${again ? " Trying again…" : ""}`);
      if (!again) return null;
      await sleep();
    }
  }
}
