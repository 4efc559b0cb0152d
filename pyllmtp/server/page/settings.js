// The settings. An empty field means the server's default.
// Each tab keeps its own. A new tab starts from the latest value that any tab gave each field.

const STORAGE_KEY = "pyllmtp-settings-1";
const fields = [...document.querySelectorAll("[name]:is(input, select, textarea)")];
const numbers = fields.filter((field) => field.type === "number");
const property = (field) => (field.type === "checkbox" ? "checked" : "value");
const stored = (storage) => JSON.parse(storage.getItem(STORAGE_KEY)) ?? {};

const defaults = Object.fromEntries(fields.map((field) => [field.name, field[property(field)]]));
const values = { ...defaults, ...stored(localStorage), ...stored(sessionStorage) };

export const setting = (name) => values[name];

// A field that is not valid goes back to its last valid value.
export function showSettings() {
  for (const field of fields.filter(({ name }) => name !== "model")) field[property(field)] = values[field.name];
}

export function showDefaults(params) {
  const unset = { max_tokens: "no limit", seed: "random" };
  for (const field of numbers) {
    const value = params?.[field.name];
    const isUnset = value === null || value === 2 ** 32 - 1;
    field.placeholder = !params ? "" : isUnset ? unset[field.name] : +value.toFixed(4);
  }
}

export function requestOptions() {
  const given = numbers.filter(({ name }) => values[name]);
  const options = Object.fromEntries(given.map(({ name }) => [name, Number(values[name])]));
  if (!values.drafting) options.n_max = 0;
  if (values.reasoning) options.enable_thinking = values.reasoning === "on";
  return options;
}

for (const field of fields) {
  field.addEventListener(field.type === "number" ? "change" : "input", () => {
    if (!field.validity.valid) return;
    values[field.name] = field[property(field)];
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(values));
    localStorage.setItem(STORAGE_KEY, JSON.stringify({ ...stored(localStorage), [field.name]: values[field.name] }));
  });
}
sessionStorage.setItem(STORAGE_KEY, JSON.stringify(values));
showSettings();
