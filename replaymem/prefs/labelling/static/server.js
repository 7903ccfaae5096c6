// Requests to the server, and the alert that says when one fails.

const RETRY_MILLISECONDS = 1500;
const STALE = 409;
const BUSY = [408, 429];

export const sleep = () => new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));

// What every request says of the page. `onStale` is called once the study or question has changed.
export const session = { study: undefined, worker: null, isStale: false, onStale() {} };

// The labelling server's own "no". Whatever a proxy says instead may pass, and is a plain error.
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function checked(response, type) {
  const has = (wanted) => response.headers.get("Content-Type")?.startsWith(wanted);
  if (response.ok && has(type)) return response;
  const error = has("application/json") && (await response.json().catch(() => null))?.error;
  if (typeof error !== "string") throw new Error(`something else answered in the server’s place, with status ${response.status}`);
  if (response.status === STALE && !session.isStale) {
    session.isStale = true;
    session.onStale();
  }
  throw response.status < 500 && !BUSY.includes(response.status) ? new Refusal(error, response.status) : new Error(error);
}

export async function call(route, body, headers = {}) {
  const { study, worker } = session;
  const response = await fetch(`api/${route}`, {
    signal: AbortSignal.timeout(15_000),
    headers: { "Content-Type": "application/json", ...headers },
    ...(body && { method: "POST", body: JSON.stringify({ study, worker, ...body }) }),
  });
  return (await checked(response, "application/json")).json();
}

export async function fetchSheet(clip) {
  const response = await fetch(`sheets/${clip.id}?study=${session.study}&stamp=${clip.stamp}`, { signal: AbortSignal.timeout(60_000) });
  return (await checked(response, "image/")).blob();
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
