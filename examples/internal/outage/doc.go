// Package outage tests, in the lab, that protocols on top of a stream live through the loss of RDMA.
package outage
