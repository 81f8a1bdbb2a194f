// Requests to the server.

const REQUEST_TIMEOUT_MS = 60_000;

export class RequestError extends Error {
  /**
   * @param {string} message
   * @param {number} status The HTTP status, or 0 if there was no response.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * Return a successful response, or throw a `RequestError` with the server's message.
 * @param {string} path
 * @param {RequestInit} options
 */
export async function sendRequest(path, options = {}) {
  const signal = options.signal ?? AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await fetch(`api/${path}`, { ...options, signal }).catch(() => {
    throw new RequestError("The server is not responding.", 0);
  });
  if (!response.ok) throw new RequestError(await response.text(), response.status);
  return response;
}

/** @param {string} path */
export const getJson = async (path) => (await sendRequest(path)).json();

/**
 * @param {string} path
 * @param {object} body
 */
export async function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  return (await sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * Wrap `task` so that calls never overlap. Calls during a run cause exactly one more run.
 * @param {() => Promise<void>} task
 */
export function coalesceCalls(task) {
  let isRunning = false;
  let isRequested = false;
  return async () => {
    isRequested = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isRequested) {
        isRequested = false;
        await task();
      }
    } finally {
      isRunning = false;
    }
  };
}
