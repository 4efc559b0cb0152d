// The model in use, the choice among a router's models, and the request for the API key.

import { ask } from "./api.js";
import { byId, element, showProblem } from "./dom.js";
import { setting, showDefaults } from "./settings.js";

const choice = byId("choice");
let contextSize = Infinity;

export const modelOption = () => (choice.hidden ? {} : { model: choice.value });
export const fillsContext = (nTokens) => nTokens >= contextSize;

export function showError(error) {
  if (error.status !== 401) return showProblem(error.message);
  byId("key-problem").textContent = setting("key") ? "That is the wrong key. Check it, and enter it again." : "";
  showProblem("This server needs its API key. Enter it in Settings.");
  byId("key-dialog").showModal();
  byId("key").select();
}

// The properties of the chosen model, or null if it is not loaded. Asking must not load it.
async function chooseAmongModels() {
  const { data } = await ask("v1/models");
  const isLoaded = ({ status }) => status.value === "loaded";
  const chosen = data.find(({ id }) => id === setting("model")) ?? data.find(isLoaded) ?? data[0];
  choice.replaceChildren(...data.map(({ id }) => element("option", { value: id, selected: id === chosen.id }, id)));
  choice.hidden = false;
  if (!chosen || !isLoaded(chosen)) return null;
  return ask(`props?${new URLSearchParams({ model: chosen.id, autoload: false })}`);
}

function placementOf(model) {
  const counts = Object.entries(model.tensors_by_device);
  const total = counts.reduce((sum, [, count]) => sum + count, 0);
  const shares = counts.map(([device, count]) => `${Math.round((100 * count) / total)}% on ${device}`);
  const drafter = model.drafter ? `drafter: ${model.drafter}` : "no head or drafter";
  return [`tensors: ${shares.join(", ")}`, drafter, `context: ${contextSize}`].join(" · ");
}

// Returns whether the server answered.
export async function showModel() {
  try {
    let model = await ask("props");
    if (model.role === "router") model = await chooseAmongModels();
    contextSize = model?.default_generation_settings.n_ctx ?? Infinity;
    document.title = byId("model").textContent = model?.model_alias ?? choice.value;
    byId("model").hidden = !choice.hidden;
    byId("placement").textContent = model ? placementOf(model) : "It loads with your next message.";
    byId("attach").hidden = model?.modalities.vision === false;
    showDefaults(model?.default_generation_settings.params);
    return true;
  } catch (error) {
    if (error.status !== 503) showError(error);
    else {
      byId("placement").textContent = "The model is loading.";
      setTimeout(showModel, 1000);
    }
    return false;
  }
}

choice.onchange = showModel;
