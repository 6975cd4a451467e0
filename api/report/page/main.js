const data = JSON.parse(byId("data").textContent);
for (const draw of [drawSummary, drawRanks, drawTimeline, drawMemory, drawBlocks]) draw(data);
