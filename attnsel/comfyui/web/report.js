// Shows AttnselReport's text inside the node.
import { app } from "../../scripts/app.js";

app.registerExtension({
  name: "attnsel.report",
  nodeCreated(node) {
    if (node.comfyClass !== "AttnselReport") return;
    const box = document.createElement("textarea");
    box.className = "comfy-multiline-input attnsel-report";
    Object.assign(box, { readOnly: true, wrap: "off", placeholder: "Run the workflow to see it." });
    box.style.fontFamily = "monospace";
    const options = { serialize: false, getMinHeight: () => 160 };
    node.addDOMWidget("report", "attnsel_report", box, options).serialize = false;
    node.setSize([720, node.computeSize()[1]]);
    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      box.value = output.text.join("\n");
    };
  },
});
