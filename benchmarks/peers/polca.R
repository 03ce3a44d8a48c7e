# Times poLCA from a given start. Usage: Rscript polca.R codes.csv start.json repeats
suppressMessages({library(poLCA); library(jsonlite)})
arguments <- commandArgs(TRUE)
codes <- read.csv(arguments[1])
start <- lapply(fromJSON(arguments[2], simplifyVector = FALSE), function(factor) sapply(factor, unlist))
formula <- as.formula(paste0("cbind(", paste(names(codes), collapse = ","), ") ~ 1"))
seconds <- Inf
for (run in seq_len(as.integer(arguments[3]))) {
  seconds <- min(seconds, system.time(
    fit <- poLCA(formula, codes, nclass = nrow(start[[1]]), probs.start = start, tol = 1e-6,
                 maxiter = 20000, na.rm = FALSE, calc.se = FALSE, verbose = FALSE)
  )[["elapsed"]])
}
cat(toJSON(list(seconds = seconds, log_likelihood = fit$llik, steps = fit$numiter),
           auto_unbox = TRUE, digits = NA), "\n")
