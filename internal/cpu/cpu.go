// Package cpu has what spinning code needs of the processor: hints, none of
// which changes what a program computes, and the number of its core.
package cpu
