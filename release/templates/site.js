// The page is complete without this. It adds copy buttons, and puts the visitor's platform first.

for (const button of document.querySelectorAll(".command button")) {
  const command = button.previousElementSibling;
  button.hidden = false;
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = "Copied";
    } catch {
      // Plain HTTP has no clipboard.
      getSelection().selectAllChildren(command);
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

function visitorsPlatform() {
  const agent = navigator.userAgent;
  if (/Windows/.test(agent)) return "windows-x86_64";
  if (/Android/.test(agent) || !/Linux/.test(agent)) return "";
  return /aarch64/.test(agent + navigator.platform) ? "linux-aarch64" : "linux-x86_64";
}

const section = document.getElementById(visitorsPlatform());
if (section) {
  section.querySelector(".yours").hidden = false;
  section.parentElement.prepend(section);
}
