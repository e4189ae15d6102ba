// Tags, which the server keeps, and the commands that save what is shown. `state.tag` is the one that a click gives.

let tags = [], lastTagged = null, changingTags = Promise.resolve();

const isCurrent = ({name}) => name.toLowerCase() === state.tag.toLowerCase();
const currentTag = () => tags.find(isCurrent) ?? {name: state.tag, count: 0, positions: []};

async function showTags() {
  const isOutdated = begin("tags"), positions = [...document.querySelectorAll(".card")].map(card => card.position);
  const found = await ask("tags", {positions: [...positions, ...state.sample === null ? [] : [state.sample]]}).catch(complain);
  if (!found) return;
  if ($("error").isLost) complain(null);
  if (isOutdated()) return;
  tags = found.tags;
  paintTags();
}

function paintTags() {
  const {name, count, positions} = currentTag();
  const others = position => tags.filter(tag => !isCurrent(tag) && tag.positions.includes(position)).map(tag => make("span", {}, tag.name));
  for (const card of document.querySelectorAll(".card")) {
    card.classList.toggle("marked", card.querySelector(".mark").ariaPressed = positions.includes(card.position));
    card.querySelector(".tags").replaceChildren(...others(card.position));
  }
  const isOn = $("large-mark").ariaPressed = positions.includes($("large").position);
  $("large-mark").textContent = isOn ? `✓ ${name}` : `Tag as ${name}`;
  $("large-tags").replaceChildren(...others($("large").position));
  $("tagging-open").textContent = `Tag: ${name}`;
  $("tag-names").replaceChildren(...tags.map(tag => make("button", {ariaPressed: isCurrent(tag), onclick: () => change({tag: tag.name}, {replace: true})}, tag.name)));
  $("tag-all").textContent = `Tag all ${number(shown.total)} that match`;
  $("untag-all").disabled = !count;
  $("tag-chart").hidden = !tags.length;
  $("tag-entries").replaceChildren(...tags.map(tagEntry));
}

/** Clicks go round: only the samples with the tag, only those without it, and all. */
function tagEntry({name, count, column}) {
  const isWanted = state.withTags.includes(name), isUnwanted = state.withoutTags.includes(name);
  return make("button", {
    className: `entry${isUnwanted ? " unwanted" : ""}`, ariaPressed: isWanted || isUnwanted, style: share(count, tags),
    title: `${column}: click for only these, and again for all but these`, onclick: () => filterByTag(name, isWanted ? false : isUnwanted ? null : true),
  }, make("span", {className: "label"}, name), make("span", {className: "faint"}, number(count)));
}

function filterByTag(name, isWanted) {
  const listed = (names, belongs) => [...names.filter(other => other !== name), ...belongs ? [name] : []];
  return change({withTags: listed(state.withTags, isWanted === true), withoutTags: listed(state.withoutTags, isWanted === false), page: 0});
}

/** Changes go one after another, and the page shows only what the server has stored. */
function changeTag(request) {
  const {tag} = state;
  return changingTags = changingTags.then(() => ask("tag", {tag, ...request()})).then(showTags, complain);
}

/** A range gives all the cards from the last one that was changed the same change. It may begin on another page. */
function toggleTag(position, isRange = false) {
  const positions = gridCards().map(card => card.position), ends = [lastTagged?.position, position].map(end => positions.indexOf(end));
  const last = lastTagged, listing = JSON.stringify({...search(), page: 0, copies: state.copies});
  if (isRange && !ends.includes(-1)) return changeTag(() => ({positions: positions.slice(Math.min(...ends), Math.max(...ends) + 1), on: last.on}));
  if (isRange && last?.listing === listing && !state.copies) return changeTag(() => ({search: JSON.parse(listing), ends: [last.position, position], on: last.on}));
  const mine = lastTagged = {position, listing};
  return changeTag(() => ({positions: [position], on: mine.on = !currentTag().positions.includes(position)}));
}

async function tagAll(on) {
  const {name, count} = currentTag(), filter = search();
  const question = on ? `Add all ${number(shown.total)} to the ${number(count)} that have the tag ${name}?` : `Take the tag ${name} from all that match?`;
  if (count && !confirm(question)) return;
  $("tagging").close();
  await changeTag(() => ({search: filter, on}));
  if (filter.tags.length && await showGrid()) showCharts();
}

async function showTagging() {
  if (!await applyInputs()) return;
  $("tag-name").value = state.tag;
  $("tagging-all").hidden = state.copies;
  $("tagging").showModal();
  $("tag-name").select();
}

async function showCommands() {
  const isOutdated = begin("commands"), {name, count} = currentTag();
  const found = await ask("commands", {...search(), tag: name, copies: state.copies, name: $("selection-name").value}).catch(complain);
  if (!found || isOutdated()) return false;
  const titles = {shown: state.copies ? "What passes, less the dropped copies" : "What passes the filter", less: `That, less those tagged ${name}`, only: `Of that, only those tagged ${name}`};
  $("commands").replaceChildren(...(count ? ["shown", "less", "only"] : ["shown"]).map(kind => {
    const {command, samples} = found[kind];
    const copy = make("button", {onclick: () => navigator.clipboard.writeText(command).then(() => { copy.textContent = "Copied"; })}, "Copy");
    return make("section", {id: `${kind}-command`},
      make("h3", {}, titles[kind] + (samples === null ? "" : `: ${counted(samples, "sample")}`)),
      make("div", {className: "command"}, make("code", {}, command), copy));
  }));
  $("selection-name").placeholder = found.name;
  $("with-marks").hidden = !count;
  $("download").textContent = `Download ${name}.csv (${counted(count, "sample")})`;
  return true;
}

/** Tags that changed since the grid was drawn may have changed what passes, so it is drawn again first. */
async function showSaving() {
  await changingTags;
  if (!await applyInputs() || (search().tags.length && !await showGrid(scrollY))) return;
  await showTags();
  if (await showCommands()) $("saving").showModal();
}

async function download() {
  const {name} = currentTag(), {csv} = await ask("tagged", {tag: name});
  make("a", {href: URL.createObjectURL(new Blob([csv], {type: "text/csv"})), download: `${name}.csv`}).click();
}
