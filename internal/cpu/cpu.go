// Package cpu gives the processor hints that spinning code needs. None of
// them changes what a program computes.
package cpu
