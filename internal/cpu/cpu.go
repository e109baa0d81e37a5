// Package cpu has what spinning code needs to know of the processor: hints, none of which changes
// what a program computes, the number of the current core, and the process's CPU time and quota.
package cpu
