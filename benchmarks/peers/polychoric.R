# Times the pairwise polychoric fits of psych and lavaan on one core: Rscript polychoric.R FILE
suppressMessages({library(psych); library(lavaan); library(jsonlite)})
options(mc.cores = 1)
Y <- read.csv(commandArgs(TRUE)[1])
seconds <- function(f) { f(); median(replicate(3, system.time(f())[["elapsed"]])) }
cat(toJSON(list(
  psych = seconds(function() polychoric(Y, correct = 0, smooth = FALSE, progress = FALSE)),
  lavaan = seconds(function() lavCor(Y, ordered = names(Y), missing = "pairwise"))
), auto_unbox = TRUE), "\n")
