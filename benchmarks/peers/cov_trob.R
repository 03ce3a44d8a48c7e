#!/usr/bin/env Rscript
# The t law by maximum likelihood: MASS::cov.trob inside a search over the degrees of freedom.
#   Rscript cov_trob.R DATA.csv
suppressMessages({library(MASS); library(mvtnorm); library(jsonlite)})
x <- as.matrix(read.csv(commandArgs(TRUE)[1]))
profile <- function(nu) {
  fit <- cov.trob(x, nu = nu, tol = 1e-12, maxit = 500)
  sum(dmvt(x, delta = fit$center, sigma = fit$cov, df = nu))
}
run <- function() optimize(profile, c(1, 100), maximum = TRUE)
best <- run()
seconds <- median(replicate(7, system.time(run())[["elapsed"]]))
cat(toJSON(list(seconds = seconds, log_likelihood = best$objective), auto_unbox = TRUE, digits = NA), "\n")
